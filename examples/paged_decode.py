"""Decode sequences of different lengths from one paged cache, and compare each step with plain attention.

    python3 examples/paged_decode.py                 # the PyPTO kernels in emu
    python3 examples/paged_decode.py --device npu

Random numbers stand in for a model's queries, keys and values. The cache starts full of NaN, which must never show.
"""

import argparse
import sys

import torch

from tilebook import ops

PROMPTS = (3, 16, 45, 130)  # tokens
HEADS, KV_HEADS, DIM, PAGE_SIZE = 8, 2, 64, 16
TOLERANCE = 2e-5


class PagedCache:
    """Hands out pages as sequences grow. Only this bookkeeping runs on the host, and it reads nothing back."""

    def __init__(self, sequences: int, pages: int, device: torch.device) -> None:
        self.k, self.v = (torch.full((pages, PAGE_SIZE, KV_HEADS, DIM), torch.nan, device=device) for _ in "kv")
        self.free = torch.randperm(pages).tolist()
        self.table = torch.full((sequences, pages), -1, dtype=torch.int32)
        self.lengths = torch.zeros(sequences, dtype=torch.int32)

    def next_slot(self, sequence: int) -> int:
        index, offset = divmod(int(self.lengths[sequence]), PAGE_SIZE)
        if offset == 0:
            self.table[sequence, index] = self.free.pop()
        self.lengths[sequence] += 1
        return int(self.table[sequence, index]) * PAGE_SIZE + offset

    def append(self, owners: list[int], k: torch.Tensor, v: torch.Tensor) -> None:
        """Token i is the next one of sequence `owners[i]`."""
        slots = torch.tensor([self.next_slot(owner) for owner in owners], dtype=torch.int32, device=k.device)
        ops.write_kv_cache(k, v, self.k, self.v, slots)

    def attend(self, q: torch.Tensor) -> torch.Tensor:
        return ops.paged_attention(q, self.k, self.v, self.table.to(q.device), self.lengths.to(q.device))


def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """PyTorch's own, in fp64, for q of [heads, dim] and one sequence's [tokens, kv_heads, dim]."""
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q[None], k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)[:, 0]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "npu"), default="cpu")
    parser.add_argument("--steps", type=int, default=16, help="tokens to decode for each sequence")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps: expected at least 1, got {args.steps}")
    if args.device == "npu" and not hasattr(torch, "npu"):
        parser.error("--device npu needs torch_npu; `tilebook doctor` says what is missing")
    device, sequences = torch.device(args.device), range(len(PROMPTS))

    torch.manual_seed(0)
    k, v = torch.randn(2, len(PROMPTS), max(PROMPTS) + args.steps, KV_HEADS, DIM).to(device)
    cache = PagedCache(len(PROMPTS), sum((prompt + args.steps) // PAGE_SIZE + 1 for prompt in PROMPTS), device)
    for sequence, prompt in enumerate(PROMPTS):
        cache.append([sequence] * prompt, k[sequence, :prompt], v[sequence, :prompt])

    errors = []
    print("step  largest error  lengths")
    for step in range(args.steps):
        ends = [prompt + step + 1 for prompt in PROMPTS]
        cache.append(list(sequences), *(torch.stack([x[i, ends[i] - 1] for i in sequences]) for x in (k, v)))
        q = torch.randn(len(PROMPTS), HEADS, DIM).to(device)
        wanted = torch.stack([plain_attention(q[i], k[i, : ends[i]], v[i, : ends[i]]) for i in sequences])
        errors.append(float((cache.attend(q).cpu() - wanted).abs().max()))
        print(f"{step + 1:4}  {errors[-1]:13.1e}  {ends}")

    passed = all(error <= TOLERANCE for error in errors)
    print(f"{'PASS' if passed else 'FAIL'}: every step must be within {TOLERANCE:.0e} of plain attention")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
