"""Everything that drives PyPTO: the chip, and the compiler, scheduler and cost model on the host."""
