"""Destinations, a file each. Reached through the `gputrace.exporters` entry-point group."""
