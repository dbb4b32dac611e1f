"""Starts, queries and ends one card's MPS control daemon, and keeps its directories.

Containers can write to the pipe directory, so nothing in it is trusted, opened or followed.
"""

import contextlib
import os
import pathlib
import shutil
import signal
import subprocess
import time

from agent.cgroup import cgroup_paths
from agent.vendors.nvidia import mps_files

PROGRAM = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
ANSWER_SECONDS = 3.0
END_SECONDS = 2.0
MAX_LOG_BYTES = 2**20
MULTIUSER_FLAGS = ("-M", "-multiuser-server")  # newer drivers have the first, and 555 only the second

_DRIVER_PROGRAMS = "/usr/local/nvidia/bin"  # where no container toolkit puts them on PATH, as on GKE
_MAX_SOCKET_PATH = 107
_LONGEST_SOCKET = "control_privileged"


class Failure(Exception):
    """The daemon does not run. The text includes the fix."""


class Daemon:
    """`ask` and `answers` may be called from any thread, the rest from one at a time."""

    def __init__(self, home: pathlib.Path, uuid: str) -> None:
        self.home = home
        self.pipe = home / "pipe"
        self.logs = home / "log"
        self._uuid = uuid
        self._output = self.logs / "output.log"
        self._record = home / "process"
        self._child: subprocess.Popen[bytes] | None = None
        self._pid, self._start_time = _read_record(self._record)  # another process may have started it

    @property
    def alive(self) -> bool:
        return bool(pid_of(self.identity))

    @property
    def identity(self) -> str:
        return f"{self._pid} {self._start_time}"

    def start(self, multiuser: bool, flag: str = MULTIUSER_FLAGS[-1]) -> None:
        self.kill()
        if len(bytes(self.pipe / _LONGEST_SOCKET)) > _MAX_SOCKET_PATH:
            raise Failure(f"{self.pipe} is too long a path for a socket; choose a shorter MPS directory")
        try:
            self._prepare()
            self._output.unlink(missing_ok=True)
            with self._output.open("ab") as output:
                self._child = subprocess.Popen(
                    [PROGRAM, "-f", *([flag] if multiuser else [])],
                    env=self._environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            self._pid = self._child.pid
            self._start_time = cgroup_paths.state_and_start(self._pid)[1]
            self._record.write_text(self.identity)
        except OSError as error:
            self.kill()
            raise Failure(_explain(error)) from error

    def admit_all_users(self) -> None:
        """Only once the daemon has made its files, so that no other user can take their names."""
        with contextlib.suppress(OSError):  # its sockets are open to all in any case
            self.pipe.chmod(0o1777)

    def ask(self, command: str) -> str | None:
        """The reply, or None if there is none."""
        control = self.pipe / "control"
        try:
            # A link could lead the command, which may be `quit`, to another card's daemon.
            if control.is_symlink() or not control.exists():
                return None
            result = subprocess.run(
                [PROGRAM],
                env=self._environment(),
                input=f"{command}\n",
                capture_output=True,
                text=True,
                errors="replace",
                timeout=ANSWER_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if result.returncode else result.stdout.strip()

    def answers(self) -> bool:
        return (self.ask("get_default_active_thread_percentage") or "")[:1].isdecimal()

    def has_clients(self) -> bool:
        servers = (self.ask("get_server_list") or "").split()
        return any((self.ask(f"get_client_list {server}") or "")[:1].isdecimal() for server in servers)

    def last_words(self) -> str:
        for path in (self._output, self.logs / "control.log"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 300))
                if text := file.read(300).decode(errors="replace").strip():
                    return text.splitlines()[-1]
        return "no message"

    def trim_logs(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.logs.iterdir():
                # Not the size: a writer that does not append leaves a hole where the old text was.
                if path.stat().st_blocks * 512 > MAX_LOG_BYTES:
                    os.truncate(path, 0)

    def end(self) -> None:
        if self.alive and self.ask("quit") is not None:
            self._wait()
        if self.alive:
            self._signal(signal.SIGTERM)
            self._wait()
        self.kill()

    def kill(self) -> None:
        """With its servers, which would keep their memory on the card."""
        self._signal(signal.SIGKILL)
        self._wait()
        if self._child:
            self._child.poll()  # not reaped before now, so that the group's ID could not go to another
        self._child, self._pid, self._start_time = None, 0, ""

    def remove(self) -> None:
        self.end()
        _remove_tree(self.home)

    def _prepare(self) -> None:
        for path in (self.home, self.logs, self.pipe):
            path.mkdir(exist_ok=True)
            path.chmod(0o755)  # a server may run as its client's user
        mps_files.open_to_containers(self.pipe)
        self.trim_logs()
        # Emptied and not replaced, because containers have this very inode mounted.
        for path in self.pipe.iterdir():
            try:
                path.unlink(missing_ok=True)
            except IsADirectoryError:
                _remove_tree(path)

    def _environment(self) -> dict[str, str]:
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith("CUDA_")},
            "PATH": os.pathsep.join([*os.get_exec_path(), _DRIVER_PROGRAMS]),
            "CUDA_VISIBLE_DEVICES": self._uuid,
            "CUDA_MPS_LOG_DIRECTORY": str(self.logs),
            PIPE_VARIABLE: str(self.pipe),
        }

    def _signal(self, number: signal.Signals) -> None:
        if self._start_time and cgroup_paths.state_and_start(self._pid)[1] == self._start_time:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, number)

    def _wait(self) -> None:
        deadline = time.monotonic() + END_SECONDS
        while self.alive and time.monotonic() < deadline:
            time.sleep(0.01)


def pid_of(identity: str) -> int:
    """Of the daemon with this identity, or 0 if it has ended."""
    pid, _, start_time = identity.partition(" ")
    state, found = cgroup_paths.state_and_start(int(pid) if pid.isdecimal() else 0)
    return int(pid) if found == start_time and state not in ("", "Z") else 0


def _read_record(record: pathlib.Path) -> tuple[int, str]:
    try:
        pid, start_time = record.read_text().split()
        return int(pid), start_time
    except (OSError, ValueError):
        return 0, ""


def _remove_tree(path: pathlib.Path) -> None:
    with contextlib.suppress(RecursionError):  # a client can nest directories without end
        shutil.rmtree(path, ignore_errors=True)


def _explain(error: OSError) -> str:
    if error.filename != PROGRAM:
        return f"{error}; mount the MPS directory into the MPS pod, writable and owned by its user"
    if isinstance(error, FileNotFoundError):
        return (
            f"{PROGRAM} is not on PATH; install the driver's compute utilities on the node, "
            "install the chart with your platform's file, and then delete the node's gpuslice-mps pod"
        )
    return f"cannot run {PROGRAM}: {error.strerror}; let the MPS pod's user execute it"
