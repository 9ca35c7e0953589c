"""Everything that a sample's spec.py needs, under one import."""

from tilebook.contract.arguments import (
    require_choice,
    require_dim,
    require_dtype,
    require_indices,
    require_int,
    require_like,
    require_not_negative,
    require_number,
    require_tensor,
)
from tilebook.contract.bounds import (
    any_order_among_ties,
    cancelling,
    exact,
    last_place,
    like_pytorch,
    nearest_integer,
    ulps,
)
from tilebook.contract.dtypes import FLOATS, FP8, INTEGERS
from tilebook.contract.operator import Backward, Case, Operator, Shape
from tilebook.contract.outputs import output_like
from tilebook.contract.precision import Comparison, ulp
from tilebook.contract.sharding import Sharding
from tilebook.errors import ArgumentError

__all__ = [
    "FLOATS", "FP8", "INTEGERS", "ArgumentError", "Backward", "Case", "Comparison", "Operator", "Shape", "Sharding",
    "any_order_among_ties", "cancelling", "exact", "last_place", "like_pytorch", "nearest_integer", "output_like",
    "require_choice", "require_dim", "require_dtype", "require_indices", "require_int", "require_like",
    "require_not_negative", "require_number", "require_tensor", "ulp", "ulps",
]  # fmt: skip
