"""How a call is cut up for a chip: the spaces of tilings, the choice among them, and the stored results."""
