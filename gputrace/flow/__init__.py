"""Chains and graphs of device work."""
