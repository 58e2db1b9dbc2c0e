"""Install the programs that tests run, once for each checkout."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from fnmatch import fnmatch

import pytest

from support.paths import CACHE

_SERVERS = CACHE / "servers"
_PAUSES_S = (2, 10)  # before each further attempt at a download


class InstallerFailed(Exception):
    """An installer ended with an error."""


@contextlib.contextmanager
def _locked(name):
    _SERVERS.mkdir(parents=True, exist_ok=True)
    with open(_SERVERS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock


def _with_retries(download):
    for pause_s in _PAUSES_S:
        with contextlib.suppress(InstallerFailed):
            return download()
        time.sleep(pause_s)
    return download()


def _once(name, install, needs="."):
    """The folder `name` in the cache, filled by `install(folder, lock)` unless it is complete and still has `needs`."""
    folder = _SERVERS / name

    def afresh():
        shutil.rmtree(folder, ignore_errors=True)
        install(folder, lock)

    with _locked(name) as lock:
        if not (finished := folder / ".installed").exists() or not (folder / needs).exists():
            _with_retries(afresh)
            finished.touch()
    return folder


def _run(lock, *command, cwd=None):
    # An installer that outlives a killed test keeps the lock, so that the next test does not race with it.
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, pass_fds=[lock.fileno()], umask=0o022)
    if done.returncode:
        raise InstallerFailed(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")


def from_conda_forge(package, version):
    """The prefix that holds the package. It skips the test where there is no micromamba to install it."""

    def install(folder, lock):
        if not shutil.which("micromamba"):
            pytest.skip(f"micromamba is needed to install {package}")
        _run(lock, "micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", f"{package}={version}")

    return _once(f"{package}-{version}", install)


def program_from_debian(package, program):
    """The program on PATH, or else from its Debian package, which is unpacked and not installed."""

    def install(folder, lock):
        if not shutil.which("apt-get"):
            pytest.skip(f"{program} is not on PATH, and there is no apt-get to fetch it")
        folder.mkdir()
        with _locked("apt") as apt_lock:  # apt-get does not wait for another's update, but fails
            if subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, capture_output=True).returncode:
                if os.geteuid():
                    pytest.skip(f"{program} is not on PATH, and apt-get cannot fetch it before an `apt-get update`")
                _run(apt_lock, "apt-get", "update", "-qq")
                _run(apt_lock, "apt-get", "download", "-qq", package, cwd=folder)
        for archive in folder.glob("*.deb"):
            _run(lock, "dpkg", "-x", archive, folder)
            archive.unlink()

    return shutil.which(program) or str(_once(package, install) / "usr/bin" / program)


def program_installed_by_apt(program, *packages):
    """The program on PATH, for which root installs these Debian packages if need be."""
    apt_get = ("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=120")

    def install():
        subprocess.run([*apt_get, "update"], capture_output=True)  # the lists at hand may do, if this fails
        _run(lock, *apt_get, "--no-install-recommends", "install", *packages)

    with _locked("apt") as lock:  # the program is on PATH before another test has finished installing it
        if not shutil.which(program) and os.geteuid() == 0 and shutil.which("apt-get"):
            _with_retries(install)
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH, and only root can install it")


def python_with(version, *packages):
    """An interpreter of its own, with these packages from PyPI."""

    def install(folder, lock):
        _run(lock, from_conda_forge("python", version).resolve() / "bin/python", "-m", "venv", folder)
        _run(lock, folder / "bin/python", "-m", "pip", "install", "-q", *packages)

    # Its interpreter is an absolute link, which breaks if the checkout is moved.
    return _once(re.sub(r"[^\w.-]+", "-", "-".join(packages)), install, needs="bin/python") / "bin/python"


def packages_beside(*packages, without=()):
    """A folder for PYTHONPATH with these wheels and none of their dependencies, less the files that match `without`."""

    def install(folder, lock):
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:"]
        _run(lock, *pip, "--dest", folder, *packages)
        for wheel in folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                wanted = [name for name in archive.namelist() if not any(fnmatch(name, each) for each in without)]
                archive.extractall(folder / "site-packages", wanted)  # by that name, gputrace knows it as a library
            wheel.unlink()

    digest = hashlib.sha256(repr((packages, without, sys.version_info[:2])).encode()).hexdigest()[:12]
    return _once(re.sub(r"[^\w.-]+", "-", f"{packages[0]}-{digest}"), install) / "site-packages"


def from_npm(name, *packages):
    """A node_modules folder with these packages."""
    if not shutil.which("npm"):
        pytest.skip(f"npm is needed to install {name}")

    def install(folder, lock):
        folder.mkdir()
        _run(lock, "npm", "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", folder, *packages)

    return _once(name, install) / "node_modules"
