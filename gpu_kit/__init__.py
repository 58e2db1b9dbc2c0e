"""The GPU kit: a folder that checks gputrace on a GPU machine with no network.

`build.py` makes it. The code that `run` imports needs only the standard library, and keeps to Python 3.9 so that an
interpreter too old for gputrace can still say whether there is a GPU.
"""
