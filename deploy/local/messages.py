"""What the local cluster tells its user. Standard output is left to the user's own command."""

import sys


class ClusterError(Exception):
    """The cluster cannot do what was asked. The message says why, and is fit to show as it is."""


class Unavailable(ClusterError):
    """This machine lacks something that the cluster needs."""


def say(message: str) -> None:
    print(f"local cluster: {message}", file=sys.stderr, flush=True)
