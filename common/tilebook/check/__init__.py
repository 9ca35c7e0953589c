"""The precision check: what PASS means, and how it is run and reported."""
