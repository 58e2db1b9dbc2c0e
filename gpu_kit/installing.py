"""Make the throwaway environment: the kit's wheels, and behind them the packages of the calling interpreter."""

import importlib.metadata
import json
import os
import platform
import shlex
import shutil
import site
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from gpu_kit.scratch import KIT, Scratch
from gpu_kit.step_run import Failed


def install(scratch: Scratch) -> Path:
    """Make the environment without pip, which the machine may lack. Return its site-packages."""
    wheels = _wheels_for_this_python()
    venv.create(scratch.venv, symlinks=True)
    (packages,) = scratch.venv.glob("lib/*/site-packages")
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    _write_command(scratch.venv / "bin", packages)
    _add_callers_packages(packages)
    _copy_programs(scratch.root)
    return packages


def _wheels_for_this_python() -> list[Path]:
    index = json.loads((KIT / "wheels/index.json").read_text())
    if index["architecture"] != platform.machine():
        raise Failed(f"the kit was built for {index['architecture']}, and this machine is {platform.machine()}")
    python = sysconfig.get_python_version() + sys.abiflags
    if sys.implementation.name != "cpython" or python not in index["pythons"]:
        raise Failed(
            f"the kit has wheels for CPython {', '.join(index['pythons'])}, and this is "
            f"{platform.python_implementation()} {python}. Name an interpreter: PYTHON run OUTPUT_DIR"
        )
    return [KIT / "wheels" / name for name in index["pythons"][python]]


def _write_command(folder: Path, packages: Path) -> None:
    (ours,) = importlib.metadata.distributions(name="gputrace", path=[str(packages)])
    for entry in ours.entry_points:
        if entry.group == "console_scripts":
            # A shebang cannot hold a path that is long or has a space, so the shell starts Python on this file.
            start = f"#!/bin/sh\n'''exec' {shlex.quote(str(folder / 'python'))} \"$0\" \"$@\"\n' '''\n"
            (folder / entry.name).write_text(f"{start}from {entry.module} import {entry.attr}\n{entry.attr}()\n")
            (folder / entry.name).chmod(0o755)


def _add_callers_packages(packages: Path) -> None:
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    folders = [os.path.abspath(folder) for folder in folders + site.getsitepackages() if os.path.isdir(folder)]
    # Unlike a bare path, `addsitedir` also runs the .pth files of the folder, which numba-cuda relies on.
    (packages / "caller.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in folders))
    # CuPy looks for NVIDIA's wheels in the running environment's own site-packages, and not along sys.path.
    for libraries in (Path(folder, "nvidia") for folder in folders):
        if libraries.is_dir():
            (packages / "nvidia").symlink_to(libraries)
            break


def _copy_programs(root: Path) -> None:
    """Copy the tests, since they write beside themselves. Modes are not copied, since the kit may be read-only."""
    for folder in ("tests", "examples", "benchmarks"):
        for path in (KIT / folder).rglob("*"):
            if path.is_file():
                copy = root / path.relative_to(KIT)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    shutil.copyfile(KIT / "pytest.ini", root / "pytest.ini")
