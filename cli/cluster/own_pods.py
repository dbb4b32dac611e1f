"""Helps the commands that create a pod of their own and wait for it: `attach`, `detach` and `doctor`."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

TIMEOUT_FIX = "raise --timeout, or ask an administrator to run `gpuslice doctor`"

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.03, 0.25


def restricted_spec(container: Mapping[str, Any], **pod_security: int) -> dict[str, Any]:
    """The spec of a pod with this one container, which passes the strictest Pod Security level."""
    unprivileged = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {
        # The agent has already pulled the image to the node.
        "containers": [{**container, "imagePullPolicy": "IfNotPresent", "securityContext": unprivileged}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "securityContext": dict(pod_security, runAsNonRoot=True, seccompProfile={"type": "RuntimeDefault"}),
    }


def poll(seconds: float) -> Iterator[float]:
    """Yields the elapsed time, with growing pauses, until that many seconds have passed."""
    began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
    while (elapsed := time.monotonic() - began) < seconds:
        yield elapsed
        time.sleep(pause)
        pause = min(pause * 1.1, _LONGEST_PAUSE_SECONDS)
