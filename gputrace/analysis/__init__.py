"""The analysis of a recording, with a file for each question that the report answers."""
