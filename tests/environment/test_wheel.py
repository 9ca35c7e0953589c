"""The wheel, built through the sdist and installed in a new venv outside the checkout."""

import site
import sys
import sysconfig
import zipfile


def test_check_and_new_work_from_the_wheel(host, checkout):
    built = host.python("-m", "build", "--no-isolation", "--outdir", "dist", checkout)
    assert built.returncode == 0, built.text
    (wheel,) = host.folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"tilebook"}
    for source, packed in ("common", ""), (".", "tilebook/"):
        files = (checkout / source).glob("tilebook/**/*.*" if source == "common" else "samples/**/*.*")
        files = [file for file in files if "__pycache__" not in file.parts]  # the software chip's C++ among them
        assert {f"{packed}{file.relative_to(checkout / source)}" for file in files} <= names
    checkout.rename(host.folder / "gone")

    # The venv borrows torch and the rest. As plain paths their .pth files are not read, so the checkout stays out.
    host.python("-m", "venv", "--without-pip", "venv")
    packages = f"venv/lib/python{sysconfig.get_python_version()}/site-packages"
    installed = host.python("-m", "pip", "--python", "venv/bin/python", "install", "--no-deps", "--no-index", wheel)
    assert installed.returncode == 0, installed.text
    borrowed = [entry for entry in sys.path if entry.endswith("-packages") or entry in site.getsitepackages()]
    host.write(f"{packages}/borrowed.pth", "\n".join(borrowed))

    def package_files():
        return {path for path in (host.folder / packages).rglob("*") if "__pycache__" not in path.parts}

    before, tilebook = package_files(), host.folder / "venv/bin/tilebook"
    where = host.run("venv/bin/python", "-c", "from tilebook.contract import catalog; print(catalog.shipped_folder())")
    assert where.stdout.strip() == f"{host.folder}/{packages}/tilebook/samples"
    assert host.run(tilebook, "new", "mine", "--from", "prelu").returncode == 0
    done = host.run(tilebook, "check", "mine", "--shape", "9x70", "--dtype", "fp32", "--run_mode", "sim")
    assert done.returncode == 0, done.text
    assert "1 of 1 samples" in done.stdout
    assert package_files() == before
    collected = host.run("venv/bin/python", "-m", "pytest", "--tilebook", "mine", "--collect-only", "-q")
    assert "mine/spec.py::mine-empty-" in collected.stdout, collected.text
