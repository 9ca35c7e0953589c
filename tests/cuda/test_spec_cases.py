"""The specs' own cases, as far as the interpreter is quick on them. `tilebook check --all` runs the rest."""

import math
import shutil

import pytest
import torch

from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.dtypes import dtype_name
from tilebook.spec import Case

TWINS = [folder for folder in catalog.samples_in(catalog.shipped_folder()) if catalog.kernel_file(folder, cuda=True)]


def small_cases():
    for folder in TWINS:
        for operator in catalog.operators(folder):
            limit = 200_000 if operator.name == "ffn" else 20_000
            for index, case in enumerate(operator.cases):
                if case.runs_on(cuda=True) and math.prod(case.shape) <= limit:
                    dtype = case.dtypes[index % len(case.dtypes)]
                    yield pytest.param(operator, case, dtype, id=f"{operator.name}-{case.name}-{dtype_name(dtype)}")


@pytest.mark.parametrize(("operator", "case", "dtype"), list(small_cases()))
def test_case_and_its_gradients(cuda, operator, case, dtype):
    row = runner.check(operator, case, dtype, "cuda", cuda.device)
    assert (row["problem"], row["notes"]) == (None, [])


@pytest.mark.parametrize("folder", TWINS, ids=lambda folder: folder.name)
def test_a_twin_passes_without_its_cuda_folder(cuda, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("cuda", "__pycache__"))
    for operator in catalog.operators(copy):
        row = runner.check(operator, Case("small", (3, 5, 7)), torch.float32, "cuda", cuda.device)
        assert row["problem"] is None


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [("softmax", (2, 9000), {}), ("rms_norm", (2, 5000), {}), ("ffn", (2, 1100, 70), {"norm": True})],
)
def test_plain_rows_of_several_blocks(cuda, name, shape, options):
    operator = catalog.plain(cuda.operator(name))
    row = runner.check(operator, Case("long", shape, **options), torch.float32, "cuda", cuda.device, gradients=False)
    assert row["problem"] is None
