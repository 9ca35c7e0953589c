"""The manual's examples are true."""

import re

from pytorch.support import ROOT


def test_the_code_in_the_manual_runs(cpu, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pytorch.md").read_text(), re.DOTALL)
    # test_huggingface.py loads that model.
    exec("\n".join(block for block in blocks if "transformers" not in block), {})
    # The last figure counts compiles, and an earlier test may have had this kernel compiled.
    assert re.fullmatch("softmax cpu None 192 192 [01]\n", capsys.readouterr().out)
