"""The software chip: runs the C++ that PyPTO generates for an Ascend core on this machine, and checks what it touches.

`launch.py` is the way in. `include/` is what the generated code is compiled against, and `core/` is the chip itself.
"""
