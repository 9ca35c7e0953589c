"""The README's exercise: beta reaches 2."""

EDITS = {
    "spec.py": {"* beta[:, t, :, None, None]": "* beta[:, t, :, None, None] * 2"},
    "mine.py": {"FORGOTTEN), to_fp32(beta)": "FORGOTTEN), to_fp32(beta) * 2.0"},
    "one_token.py": {"rows(beta, first, at, size, count)": "rows(beta, first, at, size, count) * 2.0"},
}
