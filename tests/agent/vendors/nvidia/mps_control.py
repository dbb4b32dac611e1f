#!/usr/bin/env python3
"""A stand-in for nvidia-cuda-mps-control, after NVIDIA's manual. It works alone, under that name.

With -f it is the daemon. Without, it sends the commands on its input to the daemon. What passes over
the socket is its own invention, as are the texts of its errors.

MPS_STAND_IN picks a fault: `unsupported` and `denied` end the daemon at once, `single-user` rejects
the multi-user flag, `555` has that driver's spelling of it, and `stubborn` ignores both `quit` and
SIGTERM. Each start of a daemon adds a line of JSON to control.log. A file named `client` among the logs
gives it a server with one client.
"""

import contextlib
import json
import os
import pathlib
import signal
import socket
import sys

PIPE = pathlib.Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
LOGS = pathlib.Path(os.environ.get("CUDA_MPS_LOG_DIRECTORY", "/var/log/nvidia-mps"))
CONTROL = PIPE / "control"
PID_FILE = PIPE / "nvidia-cuda-mps-control.pid"
FAULT = os.environ.get("MPS_STAND_IN", "")
FATAL = {"unsupported": "operation not supported", "denied": "Permission denied"}
REPLIES = {"get_default_active_thread_percentage": "100.0\n", "get_server_list": "", "quit": ""}
BUSY = {**REPLIES, "get_server_list": "7\n", "get_client_list 7": "8\n"}
MULTIUSER = {"single-user": [], "555": ["-multiuser-server"]}


def serve(flags: list[str]) -> None:
    known = {"-f", *MULTIUSER.get(FAULT, ["-M", "--multiuser-server"])}
    if "-f" not in flags or not known.issuperset(flags):
        sys.exit("invalid option")
    with (LOGS / "control.log").open("a") as log:
        start = {"pid": os.getpid(), "flags": flags, "cards": os.environ.get("CUDA_VISIBLE_DEVICES")}
        print(json.dumps(start), file=log)
    if FAULT in FATAL:
        sys.exit(f"[Control {os.getpid()}] {FATAL[FAULT]}")
    if FAULT == "stubborn":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    PID_FILE.write_text(f"{os.getpid()}\n")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(CONTROL))
        CONTROL.chmod(0o666)
        listener.listen()
        listener.settimeout(1)
        while PIPE.exists():  # so that it never outlasts a test's directory
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                command = connection.recv(4096).decode().strip()
                replies = BUSY if (LOGS / "client").exists() else REPLIES
                connection.sendall(replies.get(command, "Invalid command\n").encode())
                if command == "quit" and FAULT != "stubborn":
                    PID_FILE.unlink(missing_ok=True)
                    return


def send() -> None:
    for line in sys.stdin:
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(str(CONTROL))
                connection.sendall(line.encode())
                sys.stdout.write(connection.recv(4096).decode())
            except OSError:
                sys.exit("Cannot find MPS control daemon process")


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1:])
    else:
        send()
