"""The specs' own cases, as far as the interpreter is quick on them. `tilebook check --all` runs the rest."""

import math

import pytest

from tilebook.check import runner
from tilebook.contract import catalog
from tilebook.contract.dtypes import dtype_name


def small_cases():
    for folder in catalog.samples_in(catalog.shipped_folder()):
        for operator in catalog.operators(folder) if catalog.kernel_file(folder, cuda=True) else ():
            limit = 200_000 if operator.name == "ffn" else 20_000
            for index, case in enumerate(operator.cases):
                if case.runs_on(cuda=True) and math.prod(case.shape) <= limit:
                    dtype = case.dtypes[index % len(case.dtypes)]
                    yield pytest.param(operator, case, dtype, id=f"{operator.name}-{case.name}-{dtype_name(dtype)}")


@pytest.mark.parametrize(("operator", "case", "dtype"), list(small_cases()))
def test_case_and_its_gradients(cuda, operator, case, dtype):
    row = runner.check(operator, case, dtype, "cuda", cuda.device)
    assert (row["problem"], row["notes"]) == (None, [])
