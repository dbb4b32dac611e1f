"""Loopback ports that stay ours, even while the server that uses one is restarting."""

import random
import socket

from deploy.local import messages

# Below both the node ports and the ports that the kernel gives to outgoing connections.
CANDIDATES = range(20000, 30000)


def reserve() -> socket.socket:
    """Return a bound socket. Until it is closed, no other cluster can reserve its port."""
    for port in random.SystemRandom().sample(CANDIDATES, 200):
        reservation = socket.socket()
        try:
            reservation.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
            continue
        # Set after the bind: servers, which set it before theirs, may share the port, but `reserve` may not.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return reservation
    raise messages.Unavailable(f"no loopback port from {CANDIDATES[0]} to {CANDIDATES[-1]} is free")
