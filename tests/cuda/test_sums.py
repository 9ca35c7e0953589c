import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st


@settings(max_examples=10)
@given(rows=st.integers(0, 40), count=st.integers(1, 70), run=st.integers(1, 9))
@example(rows=70, count=2, run=1100)
@example(rows=300, count=601, run=1)
@example(rows=1100, count=3900, run=1)
def test_any_shape_is_summed_in_fp32(cuda, rows, count, run):
    from tilebook.cuda.sums import sum_into

    terms = torch.randint(0, 200, (rows, count, run), device=cuda.device).bfloat16()  # exact in fp32, and not in bf16
    out = cuda.randn(count)
    sum_into(out, terms, run, scale=0.5)
    assert torch.equal(out.double(), terms.double().sum((0, 2)) / 2)
