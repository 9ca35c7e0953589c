"""`tilebook new`: the copy is a new operator that passes, and a refusal writes nothing."""

import json
import shlex
from pathlib import Path

import pytest

from tilebook import cli
from tilebook.contract import catalog

SAMPLES = [folder.name for folder in catalog.samples_in(catalog.shipped_folder())]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(catalog.PATH_VARIABLE, raising=False)


def new(*arguments):
    return cli.main(["new", *map(str, arguments)])


def files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_copy_passes_at_once_under_its_own_name(sample, capsys):
    assert new("mine", "--from", sample) == 0
    assert {"README.md", "mine.py", "spec.py"} <= set(files("mine"))
    assert [file for file in files("mine") if sample in file or "_cuda" in file] == []
    said = capsys.readouterr().out
    assert "mine/spec.py:" in said
    assert "mine/mine.py:" in said
    assert f"{sample}.py" not in Path("mine/mine.py").read_text() + Path("mine/README.md").read_text()

    from tilebook.cli.sample import main

    assert main("mine/mine.py", ["--run_mode", "emu", "--json", "rows.json"]) == 0
    originals = [op.name for op in catalog.select(sample)]
    expected = {"mine"} if len(originals) == 1 else {"mine" if name == sample else f"mine_{name}" for name in originals}
    assert {row["op"] for row in json.loads(Path("rows.json").read_text())} == expected


def test_by_default_it_is_one_short_operator_that_passes_in_sim():
    assert new("mine") == 0
    assert len(Path("mine/mine.py").read_text().splitlines()) <= 40

    from tilebook.cli.sample import main

    assert main("mine/mine.py", ["--run_mode", "sim", "--dtype", "bf16", "--json", "rows.json"]) == 0
    assert [(row["op"], row["notes"]) for row in json.loads(Path("rows.json").read_text())] == [("mine", [])]


def test_the_commands_that_it_prints_work(host, capsys):
    assert new("mine", "--from", "prelu", "--dir", 'my "own" ops') == 0
    commands = [line.strip() for line in capsys.readouterr().out.splitlines()]
    check = shlex.split(next(line for line in commands if line.startswith("python3 ")))
    done = host.python(*check[1:], "matrix", "--dtype", "fp32", "--run_mode", "emu")
    assert done.returncode == 0, done.text

    name, value = shlex.split(next(line for line in commands if line.startswith("export ")))[1].split("=")
    use = "import torch, tilebook.ops; print(torch.ops.tilebook.mine(torch.tensor([-2., 3]), torch.tensor([.5])))"
    assert host.python("-c", use, **{name: value}).stdout == "tensor([-1.,  3.])\n"


@pytest.mark.parametrize("source", [[], ["--from", "swiglu"]])
def test_the_triton_kernel_comes_on_request_and_passes(source):
    pytest.importorskip("triton")
    assert new("mine", *source, "--cuda") == 0

    from tilebook.cli.sample import main

    assert main("mine/mine_cuda.py", ["--shape", "3x50"]) == 0


@pytest.mark.parametrize("flags", [[], ["--fast"], ["--cuda"], ["--fast", "--cuda"]], ids=" ".join)
def test_the_folders_come_only_on_request(flags):
    assert new("mine", "--from", "rms_norm", *flags) == 0
    assert [f"--{path.name}" for path in sorted(Path("mine").glob("*/"), reverse=True) if path.is_dir()] == flags
    assert not any("import rms_norm" in path.read_text() for path in Path("mine").rglob("*.py"))


def test_a_name_that_a_helper_has_is_refused(own_sample, capsys):
    folder = own_sample("source", before="from . import norm")
    (folder / "norm.py").touch()
    assert new("norm", "--from", folder) == 2
    assert "source.py and norm.py of source would both become norm.py" in capsys.readouterr().err
    assert not Path("norm").exists()


def test_a_copy_of_a_copy_does_not_pile_up_names():
    assert new("first", "--from", "activation") == 0
    assert new("second", "--from", "first") == 0
    assert [op.name for op in catalog.select("second")] == [f"second_{op.name}" for op in catalog.select("activation")]
    assert "launch_second_silu" in Path("second/second.py").read_text()


def test_at_a_checkouts_root_it_goes_into_samples(checkout, monkeypatch, capsys):
    monkeypatch.setattr(catalog, "shipped_folder", lambda: checkout / "samples")
    monkeypatch.chdir(checkout)
    assert new("mine") == 0
    assert checkout / "samples/mine" in catalog.all_samples()
    assert "export TILEBOOK" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["my-op"], "such as my_op"),
        (["ops/mine"], "Give the folder with --dir"),
        (["../mine"], "cannot name an operator"),
        (["2d"], "starts with a letter"),
        ([""], "cannot name an operator"),
        (["größe"], "ASCII"),
        (["__main__"], "cannot name an operator"),
        (["lambda"], "reserved"),
        (["spec"], "reserved"),
        (["fast"], "reserved"),
        (["mine", "--fast"], "Drop --fast"),
        (["mine_cuda"], "taken for a Triton kernel"),
        (["random"], "would shadow the Python module random"),
        (["sympy"], "would shadow the Python module sympy"),
        (["torch_npu"], "would shadow"),
        (["softmax"], "is taken by"),
        (["gelu"], "is taken by"),
        (["mine", "--from", "sofmax"], "The samples are activation"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_refusal_writes_nothing(arguments, expected, capsys):
    assert new(*arguments, "--dir", "parent") == 2
    assert expected in capsys.readouterr().err
    assert files(".") == []


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_what_exists_is_left_alone(make, capsys):
    make(Path("mine"))
    assert new("mine") == 2
    assert "mine exists" in capsys.readouterr().err
    assert list(Path().rglob("*")) == [Path("mine")]


def test_a_parent_that_is_a_file(capsys):
    Path("parent").write_text("mine")
    assert new("mine", "--dir", "parent") == 2
    assert "Give --dir a writable folder" in capsys.readouterr().err
    assert Path("parent").read_text() == "mine"


def test_a_full_disk_leaves_no_half_of_a_sample(monkeypatch, capsys):
    def write_text(path, *_, **__):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_text)
    assert new("mine") == 2
    assert "No space left" in capsys.readouterr().err
    assert files(".") == []


def test_a_half_edited_sample_stops_only_its_own_copy(monkeypatch, capsys):
    assert new("broken") == 0
    Path("broken/spec.py").write_text("def (")
    monkeypatch.setenv(catalog.PATH_VARIABLE, "broken")
    assert new("mine") == 0
    assert new("other", "--from", "broken") == 2
    assert "Cannot read the sample" in capsys.readouterr().err
    assert files(".") == ["broken", "mine"]
