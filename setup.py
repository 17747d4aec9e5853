"""Builds the native core. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

import nanobind
import numpy
from setuptools import Extension, setup

if sys.platform != "linux":
    sys.exit(f"ray_asyncdag runs on Linux only, not on {sys.platform}: it needs memfd and futex.")

NANOBIND = Path(nanobind.__file__).parent
SOURCES = Path("csrc")

setup(
    ext_modules=[
        Extension(
            "ray_asyncdag._native",
            # Few translation units build in a third of the time, and inline across files.
            sources=["csrc/unity.cpp", "csrc/nanobind_library.cpp"],
            depends=[str(path) for path in sorted(SOURCES.rglob("*.*"))],
            include_dirs=[
                str(SOURCES),
                nanobind.include_dir(),
                nanobind.source_dir(),
                str(NANOBIND / "ext" / "robin_map" / "include"),
                numpy.get_include(),
            ],
            define_macros=[("NDEBUG", None), ("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=[
                "-std=c++20",
                "-O2",
                "-g0",
                "-fvisibility=hidden",
                "-fno-strict-aliasing",
            ],
            language="c++",
        )
    ]
)
