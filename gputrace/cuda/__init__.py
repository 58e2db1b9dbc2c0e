"""Timing of CUDA streams through the driver API, without synchronising. Imports nothing else of gputrace."""
