"""Runs programs in the cluster for a caller that stays outside it, by sending requests to the supervisor."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from deploy.local import layout, messages
from deploy.local.sandbox import ports, supervisor

POLL_SECONDS = 0.05
WAIT_SECONDS = 300  # Only ends a wait that hangs, so it has to do for a slow and busy machine.
STOP_SECONDS = 15
LOG_TAIL_LINES = 20

Command = Sequence[str | Path]


def slowed(reached: Callable[[], object], seconds: float) -> Callable[[], bool]:
    """The same check for `Runner.wait`, with this much more time between two tries."""

    def check() -> bool:
        if not (done := bool(reached())):
            time.sleep(seconds)
        return done

    return check


class Runner:
    def __init__(self, *, path: str, isolated: bool, keep_logs: Path | None = None) -> None:
        self.state = layout.new_state()
        self.isolated = isolated
        self._launches: dict[str, dict[str, Any]] = {}
        self._reservations: list[socket.socket] = []
        self._request_ids = itertools.count()
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-m", "deploy.local.sandbox.launcher", f"--state={self.state.directory}"]
        command += [f"--control={theirs.fileno()}"]
        command += ["--isolated"] if isolated else []
        command += [f"--keep-logs={keep_logs.absolute()}"] if keep_logs else []
        # Everything in the cluster is local, and a proxy could not reach it.
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with theirs:
            self._launcher = subprocess.Popen(
                command,
                env={**inherited, "PATH": path, "PYTHONPATH": str(layout.CHECKOUT), "PYTHONUNBUFFERED": "1"},
                cwd=layout.CHECKOUT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self._request("report")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the cluster. If the wait is interrupted, the launcher finishes by itself."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._launcher.wait()
        for held in (self._control, *self._reservations):
            held.close()

    def port(self, inside: int | None = None) -> int:
        """A free port. A server in the cluster that listens on it is also at 127.0.0.1 on the host.

        In a cluster with a network of its own, the server may listen on the port `inside` instead.
        """
        reservation = ports.reserve()
        self._reservations.append(reservation)
        if self.isolated:
            reservation.listen(socket.SOMAXCONN)
            self._request("forward", descriptors=[reservation.fileno()], inside=inside)
        return int(reservation.getsockname()[1])

    def launch(self, name: str, command: Command, environment: Mapping[str, str] | None = None) -> None:
        self._launches[name] = {"command": list(map(str, command)), "environment": dict(environment or {})}
        self.start(name)

    def start(self, name: str) -> None:
        """Run again what was launched under this name."""
        self._request("start", name=name, **self._launches[self._known(name)])

    def send(self, name: str, number: signal.Signals) -> None:
        self._request("signal", name=self._known(name), number=number)

    def stop(self, name: str) -> None:
        self.send(name, signal.SIGTERM)
        if not self._ends(name, STOP_SECONDS):
            self.kill(name)

    def kill(self, name: str) -> None:
        self.send(name, signal.SIGKILL)
        if not self._ends(name, WAIT_SECONDS):
            raise self.failure(f"{name} outlived SIGKILL", name)

    def succeeds(self, name: str, command: Command) -> bool:
        """Run a short command in the cluster to its end."""
        self.launch(name, command)
        if not self._ends(name, WAIT_SECONDS):
            raise self.failure(f"{name} did not finish in {WAIT_SECONDS} s", name)
        return bool(self._request("report")["exit_codes"][name] == 0)

    def run(self, name: str, command: Command, problem: str, *related: str) -> None:
        """Like `succeeds`, but a failure is a ClusterError with the logs of this and the related names."""
        if not self.succeeds(name, command):
            raise self.failure(problem, name, *related)

    def is_running(self, name: str) -> bool:
        return name in self._request("report")["running"]

    def log(self, name: str) -> str:
        return self.state.log(self._known(name)).read_text(errors="replace")

    def wait(
        self, goal: str, reached: Callable[[], object], *needed: str, seconds: float = WAIT_SECONDS
    ) -> None:
        """Poll for a goal. Fail at once, with its log, if one of the needed processes ends."""
        deadline = time.monotonic() + seconds
        while True:
            exit_codes = self._request("report")["exit_codes"]
            for name in needed:
                if name in exit_codes:
                    raise self.failure(
                        f"waiting for {goal}: {name} ended with status {exit_codes[name]}", name
                    )
            if reached():
                return
            if time.monotonic() > deadline:
                raise self.failure(f"gave up waiting for {goal} after {seconds:g} s", *needed)
            time.sleep(POLL_SECONDS)

    def failure(self, problem: str, *names: str) -> messages.ClusterError:
        lines = [problem]
        for name in names:
            lines += [f"--- the end of {name}.log ---", *self.log(name).splitlines()[-LOG_TAIL_LINES:]]
        return messages.ClusterError("\n".join([*lines, "Set KEEP_LOGS=DIR to keep every log."]))

    def _ends(self, name: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.is_running(name):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _known(self, name: str) -> str:
        if name not in self._launches:
            raise messages.ClusterError(f"this cluster has no {name!r}: it has {', '.join(self._launches)}")
        return name

    def _request(self, action: str, *, descriptors: Sequence[int] = (), **details: object) -> dict[str, Any]:
        with self._lock, contextlib.suppress(OSError):
            request_id = next(self._request_ids)
            request = json.dumps({"id": request_id, "do": action, **details}).encode()
            socket.send_fds(self._control, [request], descriptors)
            while message := self._control.recv(supervisor.MESSAGE_BYTES):
                reply: dict[str, Any] = json.loads(message)
                if reply["id"] != request_id:
                    continue  # The answer to a request that was interrupted.
                if "error" in reply:
                    raise messages.ClusterError(reply["error"])
                return reply
        raise messages.ClusterError("the cluster has stopped; if it failed, the reason is on standard error")
