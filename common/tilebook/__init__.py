"""Worked Ascend NPU operators in the PyPTO tile DSL, and the tools that check and tune them.

Importing this package loads neither torch nor pypto, so that `tilebook doctor` works where they are broken.
"""

__version__ = "0.1.0"
