"""A user's sample becomes an op from its spec alone, and takes nothing from ours."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F

from pytorch.support import assert_near
from tilebook import ops
from tilebook.contract import catalog
from tilebook.errors import SetupError, UnsupportedError

SPEC = """
from collections.abc import Sequence
import torch
from torch import Tensor
from tilebook.spec import Operator, exact

def infer({parameters}){returns}:
    return torch.empty_like(x), x.new_empty(x.shape, dtype=torch.int32)

def reference(x, scales, flip):
    return {formula}, (x > 0).int()

OPERATOR = Operator(
    infer=infer, reference=reference, eager=reference, bound=exact, example=None, cases=[], flops=lambda **_: 1,
    backward={backward},
)
"""
KERNEL = """
def launch(out, signs, x, scales, flip):
    out.copy_(x * x * scales[flip])
    signs.copy_(x > 0)
"""


def write_sample(folder, **changes):
    """Two outputs, one of them of integers, and a parameter each of the rarer kinds."""
    parts = {
        "parameters": "x: Tensor, scales: Sequence[float] = (2.0, 3.0), *, flip: bool = False",
        "returns": " -> tuple[Tensor, Tensor]",
        "formula": "x * x * scales[flip]",
        "backward": None,
    }
    folder.mkdir()
    (folder / "spec.py").write_text(SPEC.format(**parts | changes))
    for name in "kernel.py", "kernel_cuda.py":
        (folder / name).write_text(KERNEL)
    return folder


def copy_sample(name, folder):
    return shutil.copytree(catalog.shipped_folder() / name, folder, ignore=shutil.ignore_patterns("__pycache__"))


def test_several_outputs_with_gradients_from_the_reference(tmp_path, device):
    function = ops.load(write_sample(tmp_path / f"square_on_{device.type}"))
    op = getattr(torch.ops.tilebook, f"square_on_{device.type}").default
    x = torch.tensor([-1.0, 2.0], device=device, requires_grad=True)
    assert [t.tolist() for t in function(x.detach())] == [[2, 8], [0, 1]]
    assert torch.autograd.grad(function(x, [1.0, 5.0], flip=True)[0].sum(), x)[0].tolist() == [-10, 20]
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}
    assert ops.Plan(function, (2,), (1.0, 5.0), flip=True)(x.detach())[0].tolist() == [5, 20]


def test_a_specs_own_backward_is_used(tmp_path, device):
    backward = "lambda grad, _, out, signs, x, scales, flip: (grad * out * scales[1], None, None)"
    function = ops.load(write_sample(tmp_path / "own_backward", backward=backward))
    x = torch.tensor([-1.0, 2.0], device=device, requires_grad=True)
    assert torch.autograd.grad(function(x)[0].sum(), x)[0].tolist() == [6, 24]


def test_a_reference_that_autograd_cannot_follow_is_named(tmp_path):
    function = ops.load(write_sample(tmp_path / "opaque", formula="x.detach()"))
    y, _ = function(torch.empty(2, device="meta", requires_grad=True))
    with pytest.raises(UnsupportedError, match=r"opaque has no gradient.*`backward`"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"parameters": "x, scales: dict"}, "parameter `x` of untyped"), ({"returns": ""}, "how many outputs")],
)
def test_a_signature_that_gives_no_schema_is_explained(change, message, tmp_path):
    with pytest.raises(SetupError, match=message):
        ops.load(write_sample(tmp_path / "untyped", **change))
    assert not hasattr(torch.ops.tilebook, "untyped")


@pytest.mark.parametrize(("folder", "name"), [("my-soft.max", "my_soft_max"), ("2d", "op_2d"), ("if", "op_if")])
def test_a_folder_name_becomes_an_identifier(folder, name, tmp_path):
    function = ops.load(copy_sample("softmax", tmp_path / folder))
    assert function is getattr(ops, name) is ops.load(tmp_path / folder)
    assert getattr(torch.ops.tilebook, name)(torch.empty(3, device="meta")).shape == (3,)


@pytest.mark.parametrize("name", ["softmax", "load", "name"])
def test_a_taken_name_is_not_given_out_again(name, tmp_path):
    before = vars(ops).get(name)
    function = ops.load(copy_sample("softmax", tmp_path / name))
    assert function.__name__.startswith(f"{name}_")
    assert vars(ops).get(name) is before


def test_a_copy_of_activation_runs_its_own_kernels_under_its_own_names(tmp_path, cpu):
    folder = copy_sample("activation", tmp_path / "mine")
    with (folder / "activation.py").open("a") as kernel:
        kernel.write("\n\ndef launch_silu(out, x):\n    out.fill_(7)\n")
    mine, x = ops.load(folder), torch.randn(3)
    assert sorted(vars(mine)) == ["geglu", "gelu", "silu", "swiglu"]
    assert mine.silu(x).tolist() == torch.ops.tilebook.mine_silu(x).tolist() == [7, 7, 7]
    for shipped in ops.silu, torch.ops.tilebook.silu, ops.load("silu"):
        assert_near(shipped(x), F.silu(x))


def test_a_sample_that_appears_later_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv(catalog.PATH_VARIABLE, str(tmp_path))
    with pytest.raises(AttributeError, match="no operator 'late'"):
        _ = ops.late
    folder = write_sample(tmp_path / "late")
    assert ops.late.operator.folder == folder.resolve()


def test_importing_registers_the_path_survives_broken_samples_and_loads_no_back_end(tmp_path):
    copy_sample("activation", tmp_path / "a_copy")
    write_sample(tmp_path / "fine")
    (write_sample(tmp_path / "broken") / "spec.py").write_text("1 / 0")
    script = """
        import sys, torch
        from tilebook import nn, ops
        print(sorted({"pypto", "triton", "transformers"} & set(sys.modules)))
        print(len(torch.ops.tilebook.fine(torch.empty(1, device="meta"))))
        print(ops.silu.operator.folder.name, ops.a_copy_silu.operator.folder.name, flush=True)
        ops.broken
    """
    environment = os.environ | {catalog.PATH_VARIABLE: str(tmp_path)}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "2", "activation a_copy"], done.stderr
    assert "broken did not load: ZeroDivisionError" in done.stderr
