"""Makes what the cluster needs on the host, runs the supervisor, and removes it all afterwards.

It is a process of its own, outside the caller's session and the cluster's namespaces, so it is
still there to clean up after Ctrl-C, or after the caller was killed.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from deploy.local import layout, messages
from deploy.local.sandbox import cgroups, linux, namespaces, supervisor


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--state", type=Path, required=True)
    parser.add_argument("--control", type=int, required=True)
    parser.add_argument("--isolated", action="store_true")
    parser.add_argument("--keep-logs", type=Path)
    arguments = parser.parse_args()
    state = layout.State(arguments.state)
    control = socket.socket(fileno=arguments.control)
    control.set_inheritable(False)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Not SIG_IGN, which the cluster's programs would inherit.

    with contextlib.ExitStack() as cleanup:
        state.directory.mkdir(mode=0o700)
        cleanup.callback(shutil.rmtree, state.directory)
        state.logs.mkdir()
        os.chdir(state.directory)
        if arguments.keep_logs:
            kept = arguments.keep_logs / state.directory.name
            cleanup.callback(shutil.copytree, state.logs, kept, dirs_exist_ok=True)
        hierarchies = cgroups.discover() if arguments.isolated else []
        for hierarchy in hierarchies:
            cleanup.callback(cgroups.remove, cgroups.create(hierarchy, state.directory.name))
        if arguments.isolated:
            linux.unshare(linux.NEW_PIDS)
        if (pid := os.fork()) == 0:
            os._exit(_supervise(control, state, hierarchies))  # The clean-up is the parent's alone.
        control.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _supervise(control: socket.socket, state: layout.State, hierarchies: Sequence[cgroups.Hierarchy]) -> int:
    try:
        linux.signal_when_parent_ends(signal.SIGTERM)
        if hierarchies:
            namespaces.enter(hierarchies, state.directory.name)
        supervisor.serve(control, state)
    except (OSError, messages.ClusterError) as error:
        messages.say(f"cannot set up the node: {error}; KUBELET=standin needs no namespaces")
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
