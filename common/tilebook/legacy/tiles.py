"""Helpers that released samples import from tilebook.tiles, and that no sample uses now."""

import pypto


def not_before(last: pypto.Tensor, value: pypto.Tensor) -> pypto.Tensor:
    """As `wait_for`, but NaN where `last` is not finite."""
    return value + last * 0.0
