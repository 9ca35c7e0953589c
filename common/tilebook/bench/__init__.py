"""Benchmarks: modelled in sim, measured on an NPU or a GPU, and reported in one form."""
