"""Every sample meets the habits of a real box. One process on the fake box tries them all: see fake_box/."""

import json

import pytest

from machines import FAKE_BOX, Machine, make_box
from own_sample import write_sample
from tilebook.contract import catalog

# A sample with each bad habit shows that it would be seen.
CARELESS = {
    "before": "x.double(), x.long() % 3",
    "powers": "pypto.exp(block - pypto.amax(block, -1, True)) * sum(1.0 for _ in (0,))",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    box = make_box(Machine(tmp_path_factory.mktemp("box")))
    careless = write_sample(box.folder, "careless", **CARELESS)
    with (careless / "spec.py").open("a") as spec:
        spec.write("OPERATOR.infer = lambda x: torch.empty_like(x)\n")
    done = box.python(FAKE_BOX / "every_sample.py", TILEBOOK_PATH=careless, FAKE_NPU_EVENTS=None)
    assert done.returncode == 0, done.text
    assert not (box.folder / "output").exists()
    return json.loads(done.stdout.splitlines()[-1])


def test_every_operator_passes(found):
    assert found.get("failed") is None
    shipped = {op.name for folder in catalog.samples_in(catalog.shipped_folder()) for op in catalog.operators(folder)}
    assert set(found["passed"]) == shipped | {"careless"}


def test_private_formats_give_the_same_values(found):
    assert found.get("formats") is None


@pytest.mark.parametrize("habit", ["fp64", "int64 %", "lambdas", "strides"])
def test_only_the_careless_sample_has(found, habit):
    assert [label for label in found[habit] if not label.startswith("careless")] == []
    assert found[habit]
