"""Downloads kept between runs. An entry is either complete or built again."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gpuslice"


def entry(name: str, build: Callable[[Path], None], inputs: Sequence[str] = ()) -> Path:
    """Return the entry's directory, calling `build` on it if no earlier call with these inputs finished."""
    if inputs:
        name += "-" + hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:12]
    directory = root() / name
    # A marker and not a rename, because conda packages record the path they were installed at.
    complete = directory / ".complete"
    root().mkdir(parents=True, exist_ok=True)
    with (root() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            if directory.exists():
                shutil.rmtree(directory)
            directory.mkdir()
            build(directory)
            complete.touch()
    return directory
