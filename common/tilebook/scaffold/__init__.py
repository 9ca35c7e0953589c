"""What `tilebook new` does: check a name, copy a sample under it, and say what to do next. It loads no torch."""
