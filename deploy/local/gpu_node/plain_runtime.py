"""The runtime of the node that imitates no platform: runc, plus the cards that NVIDIA's variable names.

Every real node in the mode envvar has such a runtime. This one acts only for a container that has a share
and has not been given its devices by the agent, so that the others start as quickly as with runc.
"""

import json
import shlex
import sys
from pathlib import Path

from deploy.local import layout
from deploy.local.gpu_node import card_files, devices, minors, nvidia_runtime

_SCRIPT = """#!/bin/sh
for word; do
    [ "$before" = --bundle ] && bundle=$word
    before=$word
done
case " $* " in *" create "*)
    if grep -qFf {shares} "$bundle/config.json" && ! grep -q '"/dev/nvidia[0-9]' "$bundle/config.json"
    then {modify} "$@" || exit
    fi
esac
exec runc "$@"
"""


def install(state: layout.State, cards: card_files.Cards) -> Path:
    """It may be repeated, for other cards."""
    present = [
        {
            "name": card.uuid,
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/{devices.card(card.minor)}"}]
                if card.minor is not None
                else []
            },
        }
        for card in (minors.parse(cards) if cards else ())
    ]
    settings = {"mode": "legacy", "accepts_mounts": False, "accepts_variable": True}
    path = state.write(
        "runtime.json", json.dumps(settings | {"present": {"containerEdits": {}, "devices": present}})
    )
    # A test may run the agent on other cards, which have no device nodes.
    shares = state.write("runtime.shares", "".join(f'"GPUSLICE_CARDS={card["name"]}\n' for card in present))
    modify = shlex.join([sys.executable, "-I", nvidia_runtime.__file__, str(path)])
    return layout.replace_file(
        state.directory / "runtime", _SCRIPT.format(modify=modify, shares=shlex.quote(str(shares))), 0o755
    )
