"""What `gputrace top` and the search for stuck work cost a program that nobody watches, and how soon a hang shows."""

import json
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import sys, time, gputrace
from gputrace.pipeline.live import LiveView
from gputrace.pipeline.recent import RecentSpans
from gputrace.pipeline.stuck import StuckFinder

spent = [0.0]

def timed(method):
    def call(*arguments, **keywords):
        began = time.thread_time()
        try:
            return method(*arguments, **keywords)
        finally:
            spent[0] += time.thread_time() - began
    return call

for owner, name in (LiveView, "poll"), (RecentSpans, "add"), (StuckFinder, "check"):
    setattr(owner, name, timed(getattr(owner, name)))
gputrace.configure(export="file:" + sys.argv[1])
rate, seconds, work = int(sys.argv[2]), float(sys.argv[3]), gputrace.trace(model="m")(lambda: None)
end, began = time.monotonic() + seconds, time.process_time()
while time.monotonic() < end:
    for _ in range(rate // 20):
        work()
    time.sleep(0.05 if rate else seconds)
print(spent[0] / seconds, (time.process_time() - began) / seconds)
"""
HANGS = """
import sys, time, gputrace
gputrace.configure(export="file:" + sys.argv[1])
with gputrace.trace(model="hung"):
    print(flush=True)
    time.sleep(60)
"""
SECONDS, TARGET, SHOWN_WITHIN_S = 10, 0.002, 7


def seconds_until_stuck(directory):
    with subprocess.Popen([sys.executable, "-c", HANGS, directory], stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        began = time.monotonic()
        command = [sys.executable, "-m", "gputrace", "top", str(program.pid), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as top:
            next(line for line in top.stdout if json.loads(line)["open"][0]["stuck_on"])
            top.kill()
        program.kill()
    return time.monotonic() - began


def main():
    met = True
    with tempfile.TemporaryDirectory() as directory:
        for rate in 0, 1000:
            command = [sys.executable, "-c", PROGRAM, directory, str(rate), str(SECONDS)]
            own, whole = map(float, subprocess.check_output(command).split())
            met &= (is_met := own < TARGET)
            figures = f"{own:.3%} of a core, of the process's {whole:.3%}; target {TARGET:.1%}"
            print(f"{rate:>5} tasks a second: {figures}{'' if is_met else '  MISSED'}")
        met &= (is_met := (seconds := seconds_until_stuck(directory)) < SHOWN_WITHIN_S)
    print(f"top calls a hung call stuck after {seconds:.1f} s; target {SHOWN_WITHIN_S} s{'' if is_met else '  MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
