"""What runs on the program's own threads: tasks, decorators, batches and groups."""
