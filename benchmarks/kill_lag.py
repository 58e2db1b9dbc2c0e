"""What a SIGKILL would lose beside busy threads: the age of the newest task on disk, as seen from outside."""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAM = """
import sys, threading, time, gputrace

@gputrace.trace(model="busy")
def compute():
    for _ in range(150_000):
        pass

def work():
    go.wait()
    while True:
        compute()

go = threading.Event()
for _ in range(int(sys.argv[1])):
    threading.Thread(target=work, daemon=True).start()
print(flush=True)
go.set()
time.sleep(3600)
"""


def newest_end_s(directory):
    with contextlib.suppress(ValueError), max(directory.iterdir()).open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 20_000))
        return max(map(int, re.findall(rb'"endTimeUnixNano":"(\d+)"', file.read()))) / 1e9
    return 0


def lags(threads, seconds, native):
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"GPUTRACE_EXPORT": f"file:{directory}", "GPUTRACE_NATIVE": native}
        command = [sys.executable, "-c", PROGRAM, str(threads)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            began, found = time.time(), []
            while (now := time.time()) < began + seconds:
                found.append(now - max(began, newest_end_s(Path(directory))))
                time.sleep(0.02)
            process.kill()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    seconds = parser.parse_args().seconds
    for threads, native in ((4, "1"), (32, "1"), (32, "0")):
        found = lags(threads, seconds, native)
        late = sum(lag > 1 for lag in found) / len(found)
        figures = (
            f"median {statistics.median(found):.2f} s, longest {max(found):.2f} s, over 1 s for {late:.1%} of the time"
        )
        print(f"{threads} threads, {'with' if native == '1' else 'without'} the extension: {figures}")


if __name__ == "__main__":
    main()
