"""Threads, forks, exit, signals and patches in the traced process. No other package touches these."""
