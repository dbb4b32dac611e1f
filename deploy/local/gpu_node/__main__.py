"""Runs inside the node: `python -m deploy.local.gpu_node [KIND UUID=MINOR...]`."""

import sys
from pathlib import Path

from deploy.local.gpu_node import devices, driver_files, kinds
from deploy.local.sandbox import namespaces


def main(kind: str = "", *cards: str) -> None:
    if not namespaces.is_inside():
        sys.exit("this runs only inside the local cluster's node: use `make shell NODE=...`")
    if kind:
        minors = {uuid: int(minor) for uuid, minor in (card.split("=") for card in cards)}
        driver_files.install(kinds.named(kind), minors)
    else:
        # Also for cards that come later, since the agent's container has only the nodes from its start.
        devices.make(Path("/dev"), devices.MINORS)


if __name__ == "__main__":
    main(*sys.argv[1:])
