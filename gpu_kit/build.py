"""Build the GPU kit: our wheel, the wheels that it needs, the GPU checks and the command that runs them."""

import argparse
import json
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014")
LARGEST_BYTES = 20_000_000
FOLDERS = ("gpu_kit", "tests/gpu", "tests/support", "examples")
MOVED = {"run.py": "run", "pytest.ini": "pytest.ini", "pytest_plugin.py": "tests/conftest.py"}

_without_build_products = shutil.ignore_patterns("__pycache__", "*.so", "*.o", "*.egg-info")


def pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--disable-pip-version-check"]
    if subprocess.run(command).returncode:
        sys.exit(f"The kit was not built: pip {arguments[0]} failed.")


def build_our_wheel(work: Path) -> Path:
    """Build from a copy, because setuptools would pack whatever an earlier build left in the checkout."""
    source = work / "source"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for folder in project["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(ROOT / folder, source / folder, ignore=_without_build_products, dirs_exist_ok=True)
    for path in ROOT.iterdir():
        if path.is_file() and not path.name.startswith("."):
            shutil.copy(path, source)
    pip("wheel", "--no-deps", "--wheel-dir", work / "ours", source)
    (wheel,) = (work / "ours").glob("*.whl")
    return wheel


def download_wheels(python: str, folder: Path) -> list[Path]:
    target = [f"--python-version={python}", *(f"--platform={name}_{platform.machine()}" for name in PLATFORMS)]
    pip("download", "--only-binary=:all:", *target, "--dest", folder, "-r", ROOT / "requirements/gpu-kit.txt")
    return sorted(folder.glob("*.whl"))


def add_wheels(kit: Path, work: Path) -> str:
    """Fill `wheels/`, with an index of those that suit each Python. Return the name of ours."""
    ours = build_our_wheel(work)
    wheels = {python: [ours, *download_wheels(python, work / python)] for python in PYTHONS}
    (kit / "wheels").mkdir()
    for paths in wheels.values():
        for path in paths:
            shutil.copy(path, kit / "wheels")
    names = {python: [path.name for path in paths] for python, paths in wheels.items()}
    (kit / "wheels/index.json").write_text(json.dumps({"architecture": platform.machine(), "pythons": names}, indent=2))
    return ours.name


def add_programs(kit: Path) -> None:
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, kit / folder, ignore=_without_build_products)
    (kit / "benchmarks").mkdir()
    for path in ROOT.glob("benchmarks/gpu*.py"):
        shutil.copy(path, kit / "benchmarks")
    (kit / "gpu_kit/build.py").unlink()
    for name, place in MOVED.items():
        (kit / "gpu_kit" / name).rename(kit / place)
    (kit / "run").chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=ROOT / "dist/gpu-kit", help="default: dist/gpu-kit")
    output = parser.parse_args().output
    is_kit = (output / "wheels/index.json").is_file()
    if output.exists() and not is_kit and (not output.is_dir() or any(output.iterdir())):
        parser.error(f"{output} would be replaced, and is not a kit. Name a new or empty directory.")
    with tempfile.TemporaryDirectory() as work:
        kit = Path(work, "kit")
        add_programs(kit)
        wheel = add_wheels(kit, Path(work))
        size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
        if size >= LARGEST_BYTES:
            sys.exit(f"The kit was not built: it is {size / 1e6:.1f} MB, and must be under {LARGEST_BYTES / 1e6:.0f}.")
        if output.exists():
            shutil.rmtree(output)
        shutil.copytree(kit, output)
    print(f"Built {output}: {size / 1e6:.1f} MB, with {wheel}")
    print(f"Next: copy it to a machine with a GPU, and there: {output.name}/run OUTPUT_DIR")


if __name__ == "__main__":
    main()
