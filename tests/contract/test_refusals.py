"""What the call path refuses before it writes or copies anything."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilebook import ops
from tilebook.contract import aliasing, catalog
from tilebook.emu import KernelFault
from tilebook.errors import ArgumentError, UnsupportedError

MEMORY = torch.zeros(400, dtype=torch.int16)
PLACES = st.tuples(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 14)), max_size=3), st.integers(0, 30))


def placed(memory, axes, offset):
    return memory.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)


@settings(max_examples=300)
@given(PLACES, PLACES)
def test_overlap_is_found_exactly(a, b):
    first, second = (placed(torch.arange(400), *each).flatten().tolist() for each in (a, b))
    assert aliasing.overlap(placed(MEMORY, *a), placed(MEMORY, *b)) == bool(set(first) & set(second))
    assert aliasing.repeats(placed(MEMORY, *a)) == (len(set(first)) < len(first))


def write(k_cache, v_cache, k=None):
    k = torch.tensor([1.0, 2.0]).view(2, 1, 1) if k is None else k
    ops.write_kv_cache(k, k + 6, k_cache, v_cache, torch.tensor([0, 1], dtype=torch.int32))


@pytest.mark.parametrize(
    ("caches", "words"),
    [
        (lambda m: (m[:2], m[1:3]), "k_cache and v_cache share memory"),
        (lambda m: (m[:2], m[2:3].expand(2, 1, 1, 1)), "v_cache: .*expand"),
        (lambda m: (m[:0], m[4:]), "k_cache: expected a page or more"),
    ],
)
def test_bad_caches_are_left_as_they_were(cpu, caches, words):
    memory = torch.zeros(4, 1, 1, 1)
    with pytest.raises(ArgumentError, match=words):
        write(*caches(memory))
    assert not memory.any()


def test_refusals_can_be_caught_as_the_errors_that_they_were_released_as(cpu):
    cache = torch.zeros(2, 1, 1, 1)
    with pytest.raises(UnsupportedError):
        write(cache, cache)
    with pytest.raises(KernelFault) as raised:
        write(cache[:1], cache[1:])
    assert raised.value.kind == "bounds"


def test_interleaved_caches_do_not_overlap(cpu):
    memory = torch.zeros(4, 1, 1, 1)
    write(memory[::2], memory[1::2])
    assert memory.flatten().tolist() == [1, 7, 2, 8]


def test_an_input_inside_a_changed_tensor_is_read_as_it_was():
    cache, other = torch.arange(4.0), torch.ones(2)
    given = aliasing.unaliased({"k": cache[1:3], "other": other, "cache": cache}, ["cache"])
    cache.zero_()
    assert given[0].tolist() == [1, 2]
    assert given[1] is other
    assert given[2] is cache


@pytest.mark.parametrize("eps", [-7.0, math.nan])
def test_every_eps_is_checked(eps):
    operators = [op for folder in catalog.all_samples() for op in catalog.operators(folder) if "eps" in op.parameters]
    assert len(operators) >= 3
    for operator in operators:
        named = operator.named(operator.arguments(operator.cases[0], operator.cases[0].dtypes[0]))
        with pytest.raises(ArgumentError, match="eps: "):
            operator.infer(**named | {"eps": eps})


def test_an_ignore_index_must_fit_the_targets_dtype():
    with pytest.raises(ArgumentError, match=r"ignore_index: expected an int that torch\.int32 holds"):
        ops.cross_entropy(torch.zeros(1, 2), torch.zeros(1, dtype=torch.int32), 2**32)


def huge(*shape):
    return torch.ones(()).expand(shape)


ONE = torch.zeros(1, dtype=torch.int32)
TOO_LARGE = {
    "attention": lambda: (huge(1, 1, 1, 64), *[huge(1, 2**34, 1, 64)] * 2),
    "cross_entropy": lambda: (huge(4, 2**38), torch.zeros(4).long()),
    "ffn": lambda: (huge(1, 2**20), huge(2**20, 2**20), None, huge(2**20, 2**20), None),
    "linear": lambda: (huge(1, 2**15), huge(2**24, 2**15)),
    "moe_gate": lambda: (huge(4, 2**38), 1),
    "paged_attention": lambda: (huge(1, 1, 64), *[huge(2**30, 16, 1, 64)] * 2, ONE[None], ONE),
    "varlen_attention": lambda: (huge(1, 1, 64), *[huge(2**34, 1, 64)] * 2, *[ONE.expand(2)] * 2),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_expanded_input_past_the_limits_is_never_copied(cpu, name):
    """Each copy would take a terabyte, so PyTorch's allocator would be the one to refuse."""
    with pytest.raises(UnsupportedError):
        getattr(ops, name)(*TOO_LARGE[name]())


def test_an_expanded_input_within_the_limits_runs(cpu):
    assert ops.linear(huge(1, 2048), huge(2100, 2048)).unique().tolist() == [2048]
