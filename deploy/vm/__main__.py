"""The command behind `make test-vm`."""

import argparse
import sys
import time

from deploy.local import messages, shell
from deploy.vm import checks, node


def main() -> int:
    description = "Check gpuslice on a node with cgroup v2 and the systemd cgroup driver, in a qemu guest."
    argparse.ArgumentParser(prog="python -m deploy.vm", description=description).parse_args()
    began = time.monotonic()
    with shell.exiting_cleanly(), node.running() as (local, guest):
        messages.say(f"ready in {time.monotonic() - began:.0f} s")
        checks.Checks(local, guest).run()
    messages.say(f"all checks passed in {time.monotonic() - began:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
