"""Reading of recordings: a file a format."""
