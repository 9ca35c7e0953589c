"""The gated delta rule: known values, chunks against single tokens, and transformers' own functions."""

import inspect
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("pypto")

from tilebook import ops
from tilebook.contract import catalog
from tilebook.errors import ArgumentError

OPERATOR = catalog.shipped("gated_delta_rule", "gated_delta_rule")
SPEC = catalog.import_file(OPERATOR.folder / "spec.py")


def example(shape, **options):
    torch.manual_seed(0)
    return SPEC.example(shape, torch.float32, **options)


@pytest.mark.parametrize("idle", [0, 9, 63])
def test_a_short_last_chunk_keeps_the_state(idle):
    """Before the three tokens come some that neither forget nor write."""
    ones = torch.ones(1, idle + 3, 1, 1)
    beta = torch.tensor([0.0] * idle + [0.5] * 3).view(1, -1, 1)
    out, state = ops.gated_delta_rule(ones, ones, ones, 2 * beta * math.log(0.5), beta, torch.full((1, 1, 1, 1), 8.0))
    assert out.flatten().tolist() == pytest.approx([8.0] * idle + [2.5, 1.125, 0.78125], rel=1e-6)
    assert state.item() == pytest.approx(0.78125, rel=1e-6)


@settings(max_examples=6)
@given(seq=st.integers(5, 140), dim=st.integers(2, 20), heads=st.integers(1, 3), decay=st.sampled_from([0.1, 1, 300]))
def test_a_prompt_in_chunks_gives_what_single_tokens_give(seq, dim, heads, decay):
    *by_token, first = example((1, seq, heads, dim), v_dim=7).values()
    by_token[3] *= decay
    state, outs = first, []
    for token in range(seq):
        out, state = ops.gated_delta_rule(*(x[:, token : token + 1] for x in by_token), state)
        outs.append(out)
    torch.testing.assert_close(ops.gated_delta_rule(*by_token, first), (torch.cat(outs, 1), state))


@pytest.mark.parametrize("shape", [(2, 300, 2, 8), (5, 50, 2, 8)])
def test_a_batch_past_the_scratch_takes_several_launches(shape, monkeypatch):
    named = example(shape)
    whole, names = ops.gated_delta_rule(**named), catalog.launcher(OPERATOR, False).__globals__
    monkeypatch.setitem(names, "SCRATCH_ROWS", 256)
    monkeypatch.setitem(names, "run", mock.Mock(wraps=names["run"]))
    torch.testing.assert_close(ops.gated_delta_rule(**named), whole)
    assert names["run"].call_count >= 3


@pytest.mark.parametrize(("name", "seq"), [("chunk", 150), ("recurrent", 1), ("recurrent", 3)])
def test_it_matches_qwen3_next_in_transformers(name, seq):
    modeling = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    theirs = inspect.unwrap(getattr(modeling, f"torch_{name}_gated_delta_rule"))
    q, k, v, g, beta, state = example((2, seq, 3, 32), v_dim=16).values()
    wanted = theirs(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)
    torch.testing.assert_close(ops.gated_delta_rule(q, k, v, g, beta, state), wanted)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("q", lambda q: q[0]),
        ("k", lambda k: k[:, 1:]),
        ("v", lambda v: v[:, :, :3]),
        ("g", lambda g: g[..., None]),
        ("beta", torch.Tensor.double),
        ("state", torch.Tensor.half),
        ("state", lambda state: state.mT),
    ],
)
def test_a_bad_argument_is_named(name, change):
    named = example((1, 6, 4, 8), group=2, v_dim=5)
    with pytest.raises(ArgumentError, match=f"^{name}: "):
        ops.gated_delta_rule(**named | {name: change(named[name])})
