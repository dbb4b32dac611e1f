"""The call by which the first release started the agent. gpuslice itself uses `main.serve`."""

import types
from collections.abc import Callable, Sequence
from typing import Any, cast

from agent import detect, main
from agent.attach import controller
from agent.model import cards, limiters, vendor
from agent.node import events

MakeMeans = Callable[[vendor.RulesFor, events.Reporter], Sequence[limiters.Limiter]]


def run(
    *,
    source: cards.Source,
    meter: cards.Meter | None = None,
    make_means: MakeMeans = lambda *_: (),
    attaching: controller.Machine | None = None,
    **others: Any,
) -> None:
    found = types.SimpleNamespace(
        source=source, meter=meter, make_means=make_means, for_attaching=lambda: attaching
    )
    main.serve(hardware=cast(detect.Hardware, found), attach=attaching is not None, **others)
