"""Reports and comparisons, formatted for the terminal, as JSON and as HTML."""
