"""Choosing tilings: by rule, from the stored results, or by a search."""
