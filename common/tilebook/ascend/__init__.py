"""Everything that drives PyPTO: the chip, and the compiler, interpreter and cost model on the host."""
