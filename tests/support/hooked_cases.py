"""Run many cases in one process under `gputrace run`, as each start costs more than all the cases together.

A case is a function whose name starts with `case_`, in a module of tests/run/programs.
"""

import importlib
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


def run_cases(modules):
    sys.path.insert(0, str(PROGRAMS))
    failures = {}
    for module in map(importlib.import_module, modules):
        for name in names_in(module.__name__):
            try:
                failures[name] = getattr(module, name)()
            except Exception:
                failures[name] = traceback.format_exc()
    print(json.dumps(failures))


def tasks_of(records, **fields):
    """The tasks with these values, in the order that they began."""
    chosen = [r for r in records if r.kind == "task" and all(getattr(r, k) == v for k, v in fields.items())]
    return sorted(chosen, key=lambda record: record.start_ns)


def names_in(*modules):
    source = "".join((PROGRAMS / f"{module}.py").read_text() for module in modules)
    return re.findall(r"^def (case_\w+)", source, re.MULTILINE)


def outcomes(directory, *modules):
    """For each case, its traceback or None."""
    done = subprocess.run(
        [GPUTRACE, "run", "--", sys.executable, "-m", __name__, *modules],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def check_cases(directory, *modules):
    failures = outcomes(directory, *modules)
    assert failures and not any(failures.values()), "\n".join(filter(None, failures.values()))


if __name__ == "__main__":
    run_cases(sys.argv[1:])
