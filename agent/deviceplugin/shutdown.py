"""Drains the agent before it ends, because the kubelet fails for good any GPU pod that arrives without it."""

import logging
import time
from collections.abc import Callable, Sequence

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2.0  # for the extender to see the mark, and for its last Bindings to land
_LONGEST_SECONDS = 45.0  # within the chart's grace period
_TICK_SECONDS = 0.1


def drain(
    marked: Callable[[], bool], starting: Callable[[], Sequence[str]], serve: Callable[[], None]
) -> None:
    """Calls `serve` until the node is marked as draining and every pod bound to it has started."""
    log.info("draining: serving the pods already bound here")
    began = unmarked_at = time.monotonic()
    while (now := time.monotonic()) - began < _LONGEST_SECONDS:
        serve()
        if not marked():
            unmarked_at = now
            if now - began > 5 * _QUIET_SECONDS:  # no API server, or no permission after an uninstall
                break
        elif now - unmarked_at > _QUIET_SECONDS and not starting():
            return
        time.sleep(_TICK_SECONDS)
    log.warning(
        "ending without a full drain, while these pods still start: %s", ", ".join(starting()) or "none"
    )
