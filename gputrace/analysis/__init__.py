"""Questions about a recording: a file a question."""
