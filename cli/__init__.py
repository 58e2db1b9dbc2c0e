"""The `gputrace` command: a file a command, and the terminal and HTML views."""
