"""Connections and files that carry encoded records."""
