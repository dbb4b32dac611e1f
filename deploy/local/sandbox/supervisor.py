"""The parent of every process in the cluster. With the real kubelet it is PID 1 of the namespaces.

It takes requests from `runner` over a socket. That socket closes however the runner's process ends,
and this is the one way that a cluster stops.
"""

import contextlib
import json
import select
import signal
import socket
import threading
from typing import Any

from deploy.local import layout, messages
from deploy.local.sandbox import children, port_forward, teardown

MESSAGE_BYTES = 1 << 17
REAP_SECONDS = 0.1


def serve(control: socket.socket, state: layout.State) -> None:
    processes = children.Children(state)
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        with contextlib.suppress(ConnectionError):
            while not terminated.is_set() and _serve_next(control, processes):
                pass
    finally:
        teardown.run(processes, state)


def _serve_next(control: socket.socket, processes: children.Children) -> bool:
    readable, _, _ = select.select([control], [], [], REAP_SECONDS)
    processes.reap()
    if not readable:
        return True
    message, descriptors, _, _ = socket.recv_fds(control, MESSAGE_BYTES, 1)
    if not message:
        return False
    request = json.loads(message)
    try:
        _handle(request, descriptors, processes)
        reply = {"running": processes.running, "exit_codes": processes.exit_codes}
    except (OSError, messages.ClusterError) as error:
        control.send(json.dumps({"id": request["id"], "error": str(error)}).encode())
    else:
        control.send(json.dumps({"id": request["id"], **reply}).encode())
    return True


def _handle(request: dict[str, Any], descriptors: list[int], processes: children.Children) -> None:
    match request["do"]:
        case "start":
            processes.start(request["name"], request["command"], request["environment"])
        case "signal":
            processes.send(request["name"], request["number"])
        case "forward":
            listener = socket.socket(fileno=descriptors[0])
            listener.set_inheritable(False)
            port_forward.start(listener, request["inside"] or listener.getsockname()[1])
