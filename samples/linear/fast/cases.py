"""Inputs that take the path in this folder. The check holds the plain kernel to them too."""

from ..spec import LINEAR, TRANSPOSED

CASES = {LINEAR: TRANSPOSED}
