"""Pack the recordings into an archive that is small enough to send."""

import tarfile
from pathlib import Path
from typing import TextIO

_LARGEST_BYTES = 12_000_000  # before compression


def pack(recordings: Path, archive: Path, log: TextIO) -> None:
    """Add the smallest files first, so that one huge recording does not keep the others out."""
    files = [path for path in recordings.rglob("*") if path.is_file() and path.resolve() == path]
    total = 0
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        for size, path in sorted((path.stat().st_size, path) for path in files):
            name = str(path.relative_to(recordings.parent))
            total += size
            if total <= _LARGEST_BYTES:
                tar.add(path, name)
            else:
                print(f"{name} is left out of the archive, which has no room for its {size} bytes.", file=log)
