"""`python -m gputrace`."""

import importlib

if __name__ == "__main__":
    importlib.import_module("gputrace.cli.main").main()
