"""Tracing of libraries that know nothing of gputrace. Each has a file that imports only `api`, and a row in `table`."""
