"""Tracing of libraries that have never heard of gputrace: a file a library."""
