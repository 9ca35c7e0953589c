"""Modules that run our operators, and a way to put them into a Hugging Face model."""

from tilebook import ops  # noqa: F401 (the shipped operators take their names first)
from tilebook.pytorch.huggingface import SwapReport, swap_all, swap_mlps
from tilebook.pytorch.modules import FeedForward, Linear, PReLU, RMSNorm

__all__ = ["FeedForward", "Linear", "PReLU", "RMSNorm", "SwapReport", "swap_all", "swap_mlps"]
