"""Builds the C kernels. All else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/dlakit/native/c")

# The library is loaded through ctypes and calls nothing in Python, so one build serves every version.
# It names no instruction set here: each path carries its own, and is chosen at run time.
kernels = Extension(
    "dlakit.native._kernels",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
