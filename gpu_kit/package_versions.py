"""A program that prints, as JSON, the version of each package named, or null if it is missing.

It imports none of them, since PyTorch alone can take longer than the whole set-up may.
"""

import importlib.metadata
import importlib.util
import json
import sys


def version(package: str) -> str | None:
    if importlib.util.find_spec(package) is None:
        return None
    # CuPy's distributions are named for their CUDA release, as in cupy-cuda13x.
    for name in (package, *(f"{package}-cuda{release}x" for release in range(11, 20))):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    return "unknown"


if __name__ == "__main__":
    print(json.dumps({package: version(package) for package in sys.argv[1:]}))
