"""Runs the user's command, or a shell, against the cluster, and handles the signals that stop it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping

from deploy.local import messages
from gpuslice.k8s import kube

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SIGNALLED = 128  # A shell's status for a process that a signal ended is this plus the signal.


@contextlib.contextmanager
def exiting_cleanly() -> Iterator[None]:
    """For a whole command: a stop signal unwinds the block, and an expected error is printed as it is."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: sys.exit(SIGNALLED + received))
    try:
        yield
    except (messages.ClusterError, kube.ApiError) as error:
        messages.say(str(error))
        sys.exit(1)


def run(command: str, environment: Mapping[str, str]) -> int:
    """Return the command's exit status. An empty command is an interactive shell."""
    if command:
        arguments = [shutil.which("bash") or "/bin/sh", "-c", command]
    else:
        messages.say("leave this shell to stop the cluster")
        arguments = [os.environ.get("SHELL") or "/bin/sh"]
    at_terminal = _is_in_foreground()
    # At a terminal the command shares our process group, or it could not read the keyboard.
    child = subprocess.Popen(arguments, env=environment, process_group=None if at_terminal else 0)

    def pass_on(number: int, _: object) -> None:
        if not at_terminal:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, number)
        elif number != signal.SIGINT:  # The terminal has given it Ctrl-C already.
            os.kill(child.pid, number if command else signal.SIGHUP)  # An interactive shell ignores SIGTERM.

    earlier = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        # Not reaped yet, so that its number is still its own if a signal comes just now.
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    status = child.wait()
    return status if status >= 0 else SIGNALLED - status


def _is_in_foreground() -> bool:
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY)
    except OSError:
        return False
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    finally:
        os.close(terminal)
