"""Turns an operator's contract into a PyTorch op. `tilebook.ops` and `tilebook.nn` are the public faces."""
