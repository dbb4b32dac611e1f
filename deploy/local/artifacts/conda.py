"""Installs conda packages: `python -m deploy.local.artifacts.conda CHANNEL PREFIX CACHE SPEC...`.

It is a process of its own because py-rattler's threads can abort an interpreter that is exiting.
"""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import rattler


async def install(channel: str, prefix: Path, cache: Path, specs: Sequence[str]) -> None:
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def main() -> int:
    channel, prefix, cache, *specs = sys.argv[1:]
    try:
        asyncio.run(install(channel, Path(prefix), Path(cache), specs))
    except Exception as error:  # rattler's errors share no base class.
        print(error, file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())
