"""A recording as NumPy columns."""
