"""Run many cases in one process under `gputrace run`, as each start costs more than all the cases together.

A file of cases ends with `run_cases(globals())`. Each function in it whose name starts with `case_` is one.
"""

import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

from support.paths import ROOT

PROGRAMS = ROOT / "tests" / "run" / "programs"
GPUTRACE = Path(sys.executable).with_name("gputrace")


def run_cases(namespace):
    failures = {}
    for name, case in list(namespace.items()):
        if name.startswith("case_"):
            try:
                failures[name] = case()
            except Exception:
                failures[name] = traceback.format_exc()
    print(json.dumps(failures))


def tasks_of(records, **fields):
    """The tasks with these values, in the order that they began."""
    chosen = [r for r in records if r.kind == "task" and all(getattr(r, k) == v for k, v in fields.items())]
    return sorted(chosen, key=lambda record: record.start_ns)


def names_in(program):
    return re.findall(r"^def (case_\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)


def outcomes(program, directory):
    """For each case, its traceback or None."""
    done = subprocess.run(
        [GPUTRACE, "run", "--", sys.executable, PROGRAMS / program],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
