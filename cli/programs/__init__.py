"""Programs that a command runs in a process of their own."""
