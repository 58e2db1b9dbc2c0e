"""The Perfetto timeline."""
