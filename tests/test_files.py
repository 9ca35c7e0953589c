"""Each file that a command writes appears whole or not at all."""

import os
import resource
import signal

import pytest

from tilebook import report
from tilebook.bench import plot
from tilebook.errors import SetupError

ROW = {"op": "a", "case": "b", "shape": [1], "dtype": "fp32", "basis": "measured", "time_us": 1.0, "peers_us": {}}


@pytest.mark.parametrize(
    "write",
    [lambda file: report.write_json(file, [ROW] * 99), lambda file: plot.save([ROW | {"share_of_limit": 0}], file, "")],
    ids=["text", "picture"],
)
def test_a_write_that_runs_out_of_room_leaves_the_old_file(write, tmp_path):
    (file := tmp_path / "old").write_text("precious")
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(SetupError, match="Cannot write"):
            write(str(file))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (file.read_text(), os.listdir(tmp_path)) == ("precious", ["old"])


def test_a_link_and_the_permissions_survive(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    report.write(str(link), "new")
    assert (link.is_symlink(), file.read_text(), file.stat().st_mode & 0o777) == (True, "new\n", 0o600)


def test_a_pipe_is_written_where_it_is():
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as pipe, open(writer, "wb"):
        report.write(f"/dev/fd/{writer}", "text")
        assert pipe.read(9) == b"text\n"
