"""The README's exercise: values that fit in four bits."""

EDITS = {"spec.py": {"LARGEST = 127": "LARGEST = 7"}, "mine.py": {"LARGEST = 127.0": "LARGEST = 7.0"}}
