"""The CUDA back end: what the samples' Triton kernels share, and how they are launched and timed."""
