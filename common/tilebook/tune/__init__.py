"""The search for the fastest tiling."""
