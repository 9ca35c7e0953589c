"""What is said under the tables."""

import re

import pytest

from tilebook import report
from tilebook.bench import table
from tilebook.bench.measurement import Measurement, Work

WORK = Work(None, (), least_bytes=2000, flops=3000)


@pytest.mark.parametrize(
    ("limit", "details", "words"),
    [
        ("memory", {}, "2,000 bytes.*--bandwidth is too low"),
        ("copy", {}, "2,000 bytes.*cache.*beats a copy's"),
        ("matmul", {}, "3,000 flops.*square product"),
        ("memory", {"estimate_us": 8.0}, "2,000 bytes.*least_bytes"),
        ("vector", {"estimate_us": 8.0}, "3,000 flops.*prices an operation too low"),
    ],
)
def test_a_share_over_the_limit_is_explained(limit, details, words):
    row = table.figures(Measurement(8.0, {}, limit, 10.0, details), WORK, modelled=bool(details))
    assert re.search(words, row["over_limit"])


def test_the_models_own_time_may_pass_the_limit_that_the_estimate_keeps():
    assert table.figures(Measurement(1.0, {}, "memory", 10.0, {"estimate_us": 10.0}), WORK, True)["over_limit"] is None


def test_the_explanation_is_printed(capsys):
    row = table.figures(Measurement(8.0, {}, "copy", 10.0), WORK, modelled=False)
    table.show_measured(report.console(), [row | {"op": "add", "case": "a", "shape": [4], "dtype": "fp32"}])
    assert "add a: over 100% of the limit: the spec counts 2,000 bytes" in capsys.readouterr().out
