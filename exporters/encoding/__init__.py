"""Records as bytes, in each format that a destination takes."""
