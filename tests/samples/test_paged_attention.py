"""write_kv_cache and paged_attention: known values, random caches, bad indices, and what they ask of PyPTO."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from pytorch.support import import_example
from samples.test_launches import compile_key, meta
from tilebook import ops
from tilebook.contract import catalog
from tilebook.errors import ArgumentError, DtypeError, KernelError
from tilebook.runtime.sim import kernel_calls

pytestmark = pytest.mark.filterwarnings("error::tilebook.emu.KernelWarning")


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def decoding(**replace):
    """Three pages of two slots. The first sequence has slots 4, 5 and 0, and the second has none."""
    v_cache = torch.tensor([60.0, torch.nan, torch.inf, torch.nan, 10, 20]).view(3, 2, 1, 1)
    tables = {"page_table": ints([[2, 0, 99], [-7, -7, -7]]), "lengths": ints([3, 0])}
    return {"q": torch.zeros(2, 1, 1), "k_cache": v_cache.clone(), "v_cache": v_cache} | tables | replace


def writing(**replace):
    k, caches = torch.tensor([1.0, 2, 3]).view(3, 1, 1), torch.zeros(2, 2, 2, 1, 1)
    return {"k": k, "v": -k, "k_cache": caches[0], "v_cache": caches[1], "slots": ints([3, -1, 0])} | replace


def test_nothing_unused_reaches_the_result():
    assert ops.paged_attention(**decoding()).flatten().tolist() == [30, 0]


def test_a_token_with_a_negative_slot_is_left_out():
    given = writing()
    assert ops.write_kv_cache(**given) is None
    assert given["k_cache"].flatten().tolist() == (-given["v_cache"]).flatten().tolist() == [3, 0, 0, 1]


@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 600), min_size=1, max_size=3),
    st.sampled_from([3, 16, 48, 128, 256]),
    st.tuples(st.integers(1, 6), st.integers(1, 5), st.sampled_from([1, 20, 32])),
)
def test_what_was_written_is_attended_as_by_plain_attention(lengths, page_size, sizes):
    (kv_heads, group, dim), most = sizes, max(lengths) // page_size + 1
    table = torch.randperm(len(lengths) * most, dtype=torch.int32).view(-1, most)
    k_cache, v_cache = torch.full((2, table.numel(), page_size, kv_heads, dim), torch.nan)
    q, wanted = 2 * torch.randn(len(lengths), kv_heads * group, dim), []
    for query, pages, length in zip(q, table, lengths, strict=True):
        (k, v), tokens = torch.randn(2, length, kv_heads, dim), torch.arange(length, dtype=torch.int32)
        ops.write_kv_cache(k, v, k_cache, v_cache, pages[tokens // page_size] * page_size + tokens % page_size)
        wanted.append(ops.attention(query[None, None], k[None], v[None])[0, 0])
    torch.testing.assert_close(ops.paged_attention(q, k_cache, v_cache, table, ints(lengths)), torch.stack(wanted))


@pytest.mark.parametrize(
    ("operator", "given", "words"),
    [
        (ops.paged_attention, decoding(page_table=ints([[2, 3, 0], [0, 0, 0]])), r"page_table\[0, 1\].* got 3"),
        (ops.paged_attention, decoding(page_table=ints([[-1, 0, 0], [0, 0, 0]])), r"page_table\[0, 0\].* got -1"),
        (ops.paged_attention, decoding(page_table=ints([[2], [0]])), r"lengths\[0\].* got 3"),
        (ops.paged_attention, decoding(page_table=ints([[], []])), r"lengths\[0\].* got 3"),
        (ops.write_kv_cache, writing(slots=ints([0, 4, 1])), r"slots\[1\].* got 4"),
    ],
    ids=["page too high", "negative page", "length past the table", "empty table", "slot too high"],
)
def test_an_index_out_of_range_is_named(operator, given, words):
    with pytest.raises(KernelError, match=words):
        operator(**given)


@pytest.mark.parametrize(
    ("operator", "given", "error", "words"),
    [
        (ops.paged_attention, decoding(q=torch.zeros(2, 1, 1, 1)), ArgumentError, r"q: expected shape \[batch, heads"),
        (ops.paged_attention, decoding(k_cache=torch.zeros(6, 1, 1)), ArgumentError, r"k_cache: expected shape \[pag"),
        (ops.paged_attention, decoding(v_cache=torch.zeros(2, 2, 1, 1)), ArgumentError, "v_cache: expected shape"),
        (ops.paged_attention, decoding(lengths=torch.tensor([3, 0])), DtypeError, "lengths: expected .* int32"),
        (ops.paged_attention, decoding(page_table=ints([[0]])), ArgumentError, r"page_table: expected shape \[2, pag"),
        (ops.paged_attention, decoding(lengths=ints([3, 0]).to("meta")), ArgumentError, "lengths: expected .* device"),
        (ops.write_kv_cache, writing(k=torch.zeros(3, 2, 1)), ArgumentError, r"k: expected shape \[3, 1, 1\]"),
        (ops.write_kv_cache, writing(slots=ints([0, 1])), ArgumentError, r"slots: expected shape \[3\]"),
        (ops.write_kv_cache, writing(v_cache=torch.zeros(2, 2, 1, 1).half()), DtypeError, "v_cache: expected"),
    ],
)
def test_bad_arguments_are_named(operator, given, error, words):
    with pytest.raises(error, match=words):
        operator(**given)


def test_one_tensor_cannot_be_both_caches():
    cache = torch.zeros(2, 2, 1, 1)
    with pytest.raises(ArgumentError, match="share memory"):
        ops.write_kv_cache(**writing(k_cache=cache, v_cache=cache))
    assert not cache.any()


def test_one_kernel_serves_every_batch_and_length_and_the_host_reads_none():
    operator = catalog.shipped("paged_attention", "paged_attention")

    def launches(batch, pages):
        table = torch.empty(batch, pages, dtype=torch.int32, device="meta")  # reading a meta tensor raises
        caches = [meta(batch * pages, 128, 8, 128)] * 2
        return kernel_calls(operator, operator.bind(meta(batch, 32, 128), *caches, table, table[:, 0]))

    assert len({compile_key(launch) for batch in (1, 7, 64) for n in (1, 9, 99) for launch in launches(batch, n)}) == 1


def test_the_example_passes_and_can_fail(monkeypatch, capsys):
    example = import_example("paged_decode")
    assert example.main(["--steps=4"]) == 0
    monkeypatch.setattr(example.PagedCache, "attend", lambda _, q: q * torch.nan)
    assert example.main(["--steps=1"]) == 1
    assert [line[:4] for line in capsys.readouterr().out.splitlines() if "every step" in line] == ["PASS", "FAIL"]
