"""Puts on the node what NVIDIA's driver and toolkit would have put there."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path

import yaml

from deploy.local import layout
from deploy.local.gpu_node import cdi_specs, devices, kinds, nvidia_runtime

RUNTIME = cdi_specs.HOOK.with_name("nvidia-container-runtime")
_SETTINGS = RUNTIME.with_name("config.json")
_DRIVER_READY = Path("/run/nvidia/validations/driver-ready")
# runc is called several times for each container, and only `create` is worth the start of a Python.
_RUNTIME_SCRIPT = f"""#!/bin/sh
case " $* " in *" create "*)
    {shlex.join([sys.executable, "-I", nvidia_runtime.__file__, str(_SETTINGS)])} "$@" || exit
esac
exec runc "$@"
"""
# `create-symlinks --link TARGET::LINK...`. runc starts this hook in the container's root, and the test
# for the target keeps it from writing anywhere else.
_HOOK_SCRIPT = """#!/bin/sh
for word; do
    case $word in *::*)
        target=${word%%::*} link=.${word#*::}
        [ -f "${link%/*}/$target" ] && ln -sf "$target" "$link" || exit
    esac
done
"""


def install(kind: kinds.Kind, cards: cdi_specs.MinorsByUuid) -> None:
    """It may be repeated, for other cards or for a spec that was lost."""
    devices.make(kind.dev_root / "dev", cards.values())
    for name in cdi_specs.LIBRARIES:
        library = cdi_specs.library_directory(kind) / name
        if not library.exists():
            layout.replace_file(library, f"This file stands for {name}.\n")
            library.with_name(cdi_specs.soname(name)).symlink_to(name)
    if kind.toolkit:
        _install_toolkit(kind, kind.toolkit, cards)
    else:
        (kind.driver_root / "vulkan/icd.d").mkdir(parents=True, exist_ok=True)
    if kind.has_operator:
        roots = f"NVIDIA_DRIVER_ROOT={kind.driver_root}\nNVIDIA_DEV_ROOT={kind.dev_root}\n"
        layout.replace_file(_DRIVER_READY, f"IS_HOST_DRIVER=false\n{roots}")


def _install_toolkit(kind: kinds.Kind, toolkit: kinds.Toolkit, cards: cdi_specs.MinorsByUuid) -> None:
    # The real runtime asks the driver for this.
    present = cdi_specs.of_cards(kind, nvidia_runtime.AUTOMATIC_KIND, cards)
    layout.replace_file(
        _SETTINGS, json.dumps(dataclasses.asdict(toolkit) | {"present": present}, default=str)
    )
    layout.replace_file(RUNTIME, _RUNTIME_SCRIPT, 0o755)
    layout.replace_file(cdi_specs.HOOK, _HOOK_SCRIPT, 0o755)
    if toolkit.spec:
        spec = (
            cdi_specs.of_management(kind, toolkit.default_kind, cards)
            if kind.has_operator
            else cdi_specs.of_cards(kind, toolkit.default_kind, cards, by_index=toolkit.names_by_index)
        )
        as_json = toolkit.spec.suffix == ".json"
        layout.replace_file(
            toolkit.spec, json.dumps(spec) if as_json else yaml.safe_dump(spec, explicit_start=True)
        )
