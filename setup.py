"""Build the C extension. Everything else about the package is in pyproject.toml."""

from glob import glob
from runpy import run_path

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "gputrace.native._extension",
            sources=sorted(glob("gputrace/native/*.c")),
            depends=sorted(glob("gputrace/native/*.h")),
            define_macros=[("SOURCES_CHECKSUM", str(run_path("gputrace/native/sources.py")["checksum"]()))],
            extra_compile_args=["-fno-exceptions", "-fno-plt"],  # twins.h says why it needs the first
            py_limited_api=True,
            optional=True,  # without a compiler the install goes on, and the Python path is used
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
