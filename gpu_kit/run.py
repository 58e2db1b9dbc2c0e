#!/usr/bin/env python3
"""The GPU kit's command, which the build names `run`. Any Python 3 can parse this file."""

import json
import os
import sys


def refuse_this_python() -> int:
    reason = "the kit needs Python 3.11 or later, and this is " + sys.version.split()[0]
    print("Failed: " + reason, file=sys.stderr)
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        return 2
    os.makedirs(sys.argv[1], exist_ok=True)
    with open(os.path.join(sys.argv[1], "results.json"), "w") as file:
        json.dump({"status": 1, "outcome": "failed", "reason": reason}, file)
    return 1


if __name__ == "__main__":
    if tuple(sys.version_info) < (3, 9):
        sys.exit(refuse_this_python())
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
    from gpu_kit.main import main

    sys.exit(main())
