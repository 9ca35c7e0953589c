"""Checks operators on random shapes, layouts and dtypes, forward and backward, as device code.

    python3 scripts/sweep.py --count 300             all the samples, in turn
    python3 scripts/sweep.py softmax my_op/ --count 20

A trial depends on its seed and its operator alone, and one that fails prints the command that repeats it.
"""

import argparse
import math
import random
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.dtypes import dtype_name, shape_name
from tilebook.contract.operator import Case, Operator, Shape, as_tuple
from tilebook.errors import SetupError, UnsupportedError, plainly
from tilebook.runtime import call
from tilebook.runtime.emu import BACKEND as EMU

# Heads, widths and vocabularies of SmolLM2, Qwen2, Llama 2 and 3, Phi and Gemma.
MODEL_SIZES = [64, 80, 96, 128, 256, 576, 896, 1536, 2048, 3584, 4096, 4864, 5120, 8192, 11008, 14336]
MODEL_SIZES += [32000, 49152, 128256, 151936]
FLOPS_PER_ELEMENT = 400


def _sliced(tensor: Tensor, rng: random.Random) -> Tensor:
    axis, before = rng.randrange(tensor.dim()), rng.choice([0, 1, 3, 16])
    shape = [size + (before + rng.randint(1, 9)) * (index == axis) for index, size in enumerate(tensor.shape)]
    return tensor.new_ones(shape).narrow(axis, before, tensor.shape[axis]).copy_(tensor)


def _permuted(tensor: Tensor, rng: random.Random) -> Tensor:
    order = rng.sample(range(tensor.dim()), tensor.dim())
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _stepped(tensor: Tensor, rng: random.Random) -> Tensor:
    return tensor.new_ones(*tensor.shape, 2)[..., 0].copy_(tensor)


LAYOUTS: list[Callable[[Tensor, random.Random], Tensor]] = [_sliced, _sliced, _permuted, _permuted, _stepped]


class Trial(NamedTuple):
    case: Case
    dtype: torch.dtype
    described: str


def _size(rng: random.Random, usual: int) -> int:
    edge = 2 ** rng.randint(3, 12) + rng.randint(-1, 1)
    return rng.choice([usual, usual, rng.randint(1, 9), edge, round(2 ** rng.uniform(0, 15)), rng.choice(MODEL_SIZES)])


def _draw(operator: Operator, rng: random.Random, elements: int) -> Trial | None:
    """One of the spec's cases, with its settings, at another size and in other layouts. None if that is too large."""
    base = rng.choice([case for case in (*operator.cases, *operator.benchmarks) if case.runs_on(False) and case.shape])
    settings = {name: value for name, value in base.replace.items() if isinstance(value, int | float | str)}
    shape, dtype = tuple(_size(rng, size) for size in base.shape), rng.choice(base.dtypes)
    if not 0 < math.prod(shape) <= elements * FLOPS_PER_ELEMENT:
        return None
    dense = Case(Case.CUSTOM, shape).with_settings(settings)
    try:
        named = operator.named(operator.arguments(dense, dtype, "meta"))
    except Exception:  # its example reads values
        named = operator.named(operator.arguments(dense, dtype)) if math.prod(shape) <= elements else {}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    largest = max(tensor.numel() for tensor in (*tensors.values(), *as_tuple(operator.infer(**named))))
    if largest > elements:
        return None
    if operator.flops(**operator.named(operator.arguments(dense, dtype))) > elements * FLOPS_PER_ELEMENT:
        return None  # counted on real tensors, since it may read their lengths
    layouts = {name: rng.choice(LAYOUTS) for name, tensor in tensors.items() if tensor.dim() and rng.random() < 0.3}
    layout_seed = rng.random()

    def example(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
        own, again = operator.named(operator.arguments(dense, dtype)), random.Random(layout_seed)
        return own | {name: layout(own[name], again) for name, layout in layouts.items()}

    case = Case(Case.CUSTOM, shape, example=example, check_gradients=base.check_gradients)
    operator.infer(**operator.named(arguments := operator.arguments(case, dtype)))
    try:
        with EMU.kernels_off():
            call.call(operator, arguments, EMU.name)
    except UnsupportedError:  # past a limit that the launch names
        return None
    except Exception:  # the trial will report it
        pass
    words = [f"{name}={value}" for name, value in settings.items()]
    words += [f"{name} {layout.__name__[1:]}" for name, layout in layouts.items()]
    return Trial(case, dtype, ", ".join([f"{shape_name(shape)} {dtype_name(dtype)}", *words]))


def trial_for(operator: Operator, seed: int, elements: int) -> Trial:
    rng = random.Random(f"{operator.name} {seed}")
    for _ in range(2000):
        try:
            if trial := _draw(operator, rng, elements):
                return trial
        except Exception:  # the spec does not take that shape or layout
            continue
    raise SetupError(f"{operator.name}'s spec takes none of the shapes that were drawn. Raise --elements.")


def sweep(names: Sequence[str], seeds: range, mode: str, elements: int) -> int:
    operators = [op for name in names or map(str, catalog.all_samples()) for op in catalog.select(name)]
    failures = 0
    for seed in seeds:
        operator = operators[seed % len(operators)]
        case, dtype, described = trial_for(operator, seed, elements)
        row = runner.check(operator, case, dtype, mode, torch.device("cpu"))
        print(f"{'PASS' if row['passed'] else 'FAIL'} {seed} {operator.name} {described}", flush=True)
        if not row["passed"]:
            failures += 1
            name = operator.name if operator.folder in catalog.all_samples() else str(operator.folder)
            again = [name, "--seed", seed, "--count", 1, "--elements", elements, "--run_mode", mode]
            print(f"{row['problem']}\nAgain: python3 scripts/sweep.py {shlex.join(map(str, again))}", flush=True)
    print(f"{'FAIL' if failures else 'PASS'}: {len(seeds) - failures} of {len(seeds)} trials in {mode} mode")
    return int(failures > 0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="samples, operators or folders; by default, all")
    parser.add_argument("--count", type=int, default=100, help="how many trials")
    parser.add_argument("--seed", type=int, default=0, help="the first trial's")
    parser.add_argument("--elements", type=int, default=5_000_000, help="the most in one tensor")
    parser.add_argument("--run_mode", choices=["sim", "emu"], default="sim")
    args = parser.parse_args(argv)
    if args.count < 1:
        parser.error("--count must be 1 or more")
    return plainly(lambda: sweep(args.names, range(args.seed, args.seed + args.count), args.run_mode, args.elements))


if __name__ == "__main__":
    raise SystemExit(main())
