"""Builds the stand-in for NVIDIA's management library. nvml.c describes the files that drive it."""

import pathlib
import subprocess

SOURCE = pathlib.Path(__file__).with_name("nvml.c")


def build(directory: pathlib.Path, source: pathlib.Path = SOURCE) -> pathlib.Path:
    """The library, which a process finds with `directory` in its LD_LIBRARY_PATH. Needs `cc`."""
    library = directory / "libnvidia-ml.so.1"
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return library
