"""Starts, signals and stops the supervisor's child processes, by name.

A signal goes only to a child that has not been waited for. The kernel cannot give such a child's
number to another process, so no signal can reach a process outside the cluster.
"""

import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence

from deploy.local import layout, messages

POLL_SECONDS = 0.02
KILL_SECONDS = 10


class Children:
    def __init__(self, state: layout.State) -> None:
        self._state = state
        self._pids: dict[str, int] = {}
        self.exit_codes: dict[str, int] = {}

    @property
    def running(self) -> list[str]:
        return list(self._pids)

    def start(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        if name in self._pids:
            raise messages.ClusterError(f"{name} is already running: stop it first")
        log = str(self._state.log(name))
        self._pids[name] = os.posix_spawnp(
            layout.ENDS_WITH_PARENT[0],
            [*layout.ENDS_WITH_PARENT, *command],
            {**os.environ, **environment},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setsid=True,
            setsigdef=(signal.SIGPIPE,),
        )
        self.exit_codes.pop(name, None)

    def send(self, name: str, number: int) -> None:
        if name not in self._pids:
            return
        # On SIGTERM a server ends its workers itself, in its own order.
        deliver = os.kill if number == signal.SIGTERM else os.killpg
        deliver(self._pids[name], number)

    def reap(self) -> None:
        """Wait for every child that has ended. As PID 1, that includes the orphans of the namespace."""
        while (pid := _ended_child()) is not None:
            name = next((name for name, own in self._pids.items() if own == pid), None)
            if name is not None:
                self.send(name, signal.SIGKILL)  # Any workers that it left.
            _, status = os.waitpid(pid, 0)
            if name is not None:
                del self._pids[name]
                self.exit_codes[name] = os.waitstatus_to_exitcode(status)

    def stop(self, names: Iterable[str], *, patience: float) -> None:
        """SIGTERM them all, then SIGKILL those that still run after `patience` seconds."""
        names = set(names)
        for number, seconds in ((signal.SIGTERM, patience), (signal.SIGKILL, KILL_SECONDS)):
            for name in names:
                self.send(name, number)
                self.send(name, signal.SIGCONT)
            deadline = time.monotonic() + seconds
            while names & self._pids.keys() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                self.reap()


def _ended_child() -> int | None:
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return None if ended is None else ended.si_pid
