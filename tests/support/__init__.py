"""Code that tests, and the programs they start, share."""
