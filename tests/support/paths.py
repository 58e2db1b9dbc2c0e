"""Where things are."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
CACHE = ROOT / ".cache"  # installed servers and built drivers

# The interpreters by version: this one, and those of pyenv.
PYTHONS = {path.parts[-3][:4]: path for path in sorted(Path.home().glob(".pyenv/versions/3.1[1-9].*/bin/python"))}
PYTHONS["{}.{}".format(*sys.version_info)] = Path(sys.executable)
