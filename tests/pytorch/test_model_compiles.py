"""Each compile costs a chip seconds and 32 MiB, so a swapped model's token counts must share few kernels."""

import pytest
import torch

from tilebook.nn import swap_all
from tilebook.runtime import backend_for

transformers = pytest.importorskip("transformers", minversion="5.0")
pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize(
    ("training", "counts", "most"),
    [(False, [*range(1, 64), *range(64, 2049, 16)], 30), (True, range(8, 301, 4), 40)],
    ids=["prompts", "training"],
)
def test_at_the_widths_of_qwen2(training, counts, most):
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    model = transformers.Qwen2Model(transformers.Qwen2Config(**sizes, num_hidden_layers=1, vocab_size=8)).bfloat16()
    swap_all(model)
    emu = backend_for("emu")
    with emu.kernels_off() as launches, torch.set_grad_enabled(training):
        for tokens in counts:
            out = model(torch.zeros(1, tokens, dtype=torch.long), use_cache=False).last_hidden_state
            if training:
                out.backward(torch.zeros_like(out))
    assert 4 < emu.compiles(launches) <= most
