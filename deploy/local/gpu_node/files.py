"""Puts on the node what NVIDIA's driver and toolkit would have put there."""

import dataclasses
import json
import shlex
import sys
from pathlib import Path

import yaml

from deploy.local.gpu_node import devices, kinds, runtime, specs

RUNTIME = specs.HOOK.with_name("nvidia-container-runtime")
_SETTINGS = RUNTIME.with_name("config.json")
_DRIVER_READY = Path("/run/nvidia/validations/driver-ready")
# runc is called several times for each container, and only `create` is worth the start of a Python.
_RUNTIME_SCRIPT = f"""#!/bin/sh
case " $* " in *" create "*)
    {shlex.join([sys.executable, "-I", runtime.__file__, str(_SETTINGS)])} "$@" || exit
esac
exec runc "$@"
"""
# `create-symlinks --link TARGET::LINK...`. runc starts this hook in the container's root, and the test
# for the target keeps it from writing anywhere else.
_HOOK_SCRIPT = """#!/bin/sh
for each; do
    case $each in *::*)
        target=${each%%::*} link=.${each#*::}
        [ -f "${link%/*}/$target" ] && ln -sf "$target" "$link" || exit
    esac
done
"""


def install(kind: kinds.Kind, cards: specs.MinorsByUuid) -> None:
    """It may be repeated, for other cards or for a spec that was lost."""
    devices.make(kind.dev_root / "dev", cards.values())
    for name in specs.LIBRARIES:
        library = specs.library_directory(kind) / name
        if not library.exists():
            _write(library, f"This file stands for {name}.\n")
            library.with_name(specs.soname(name)).symlink_to(name)
    if kind.toolkit:
        _install_toolkit(kind, kind.toolkit, cards)
    else:
        (kind.driver_root / "vulkan/icd.d").mkdir(parents=True, exist_ok=True)
    if kind.has_operator:
        roots = f"NVIDIA_DRIVER_ROOT={kind.driver_root}\nNVIDIA_DEV_ROOT={kind.dev_root}\n"
        _write(_DRIVER_READY, f"IS_HOST_DRIVER=false\n{roots}")


def _install_toolkit(kind: kinds.Kind, toolkit: kinds.Toolkit, cards: specs.MinorsByUuid) -> None:
    # The real runtime asks the driver for this.
    present = specs.of_cards(kind, runtime.AUTOMATIC_KIND, cards)
    _write(_SETTINGS, json.dumps(dataclasses.asdict(toolkit) | {"present": present}, default=str))
    _write(RUNTIME, _RUNTIME_SCRIPT, 0o755)
    _write(specs.HOOK, _HOOK_SCRIPT, 0o755)
    if toolkit.spec:
        spec = (
            specs.of_management(kind, toolkit.default_kind, cards)
            if kind.has_operator
            else specs.of_cards(kind, toolkit.default_kind, cards, by_index=toolkit.names_by_index)
        )
        as_json = toolkit.spec.suffix == ".json"
        _write(toolkit.spec, json.dumps(spec) if as_json else yaml.safe_dump(spec, explicit_start=True))


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text)
    draft.chmod(mode)
    draft.replace(path)
