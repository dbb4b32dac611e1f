"""The parent of every process in the cluster. With the real kubelet it is PID 1 of the namespaces.

It takes orders from the owner (`runner`) over a socket. That socket closes however the owner ends,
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
from deploy.local.sandbox import children, relay, teardown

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
    order = json.loads(message)
    try:
        _obey(order, descriptors, processes)
        reply = {"running": processes.running, "exit_codes": processes.exit_codes}
    except (OSError, messages.ClusterError) as error:
        control.send(json.dumps({"id": order["id"], "error": str(error)}).encode())
    else:
        control.send(json.dumps({"id": order["id"], **reply}).encode())
    return True


def _obey(order: dict[str, Any], descriptors: list[int], processes: children.Children) -> None:
    match order["do"]:
        case "start":
            processes.start(order["name"], order["command"], order["environment"])
        case "signal":
            processes.send(order["name"], order["number"])
        case "relay":
            listener = socket.socket(fileno=descriptors[0])
            listener.set_inheritable(False)
            relay.start(listener, order["inside"] or listener.getsockname()[1])
