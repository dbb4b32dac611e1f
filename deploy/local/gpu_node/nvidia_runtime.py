"""Stands in for nvidia-container-runtime: given SETTINGS and runc's arguments, it edits the bundle.

It follows the toolkit's rules, as of 1.20, for what a container asks and is given. It is a check on
gpuslice, so it imports nothing from the project. In mode legacy the real one acts through a hook,
behind runc's back; this one makes the same changes in the bundle.
"""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

AUTOMATIC_KIND = "runtime.nvidia.com/gpu"  # Needs no spec file.
SPEC_DIRECTORIES = (Path("/etc/cdi"), Path("/var/run/cdi"))
_REQUEST_MOUNTS = "/var/run/nvidia-container-devices"
_QUALIFIED = re.compile(r"[\w.-]+/[\w.-]+=[\w.:-]+")

Object = dict[str, Any]


class Failure(Exception):
    """The container cannot be created."""


def modify(config: Object, settings: Object, directories: Sequence[Path] = SPEC_DIRECTORIES) -> None:
    """Edit an OCI configuration in place."""
    mode = settings["mode"]
    asked = _annotated(config) or _requested(config, settings)
    if mode == "auto" and asked and all(map(_QUALIFIED.fullmatch, asked)):
        mode = "cdi"
    if mode != "cdi":
        asked = _requested(config, settings)
    if not asked:
        return
    if mode == "legacy":
        found = _present(
            settings, filter(None, asked), "nvidia-container-cli: device error: {}: unknown device"
        )
        _apply(config, [edits | {"env": []} for edits in found])
        return
    kind = settings["default_kind"] if mode == "cdi" else AUTOMATIC_KIND
    names = [name if _QUALIFIED.fullmatch(name) else f"{kind}={name or 'none'}" for name in asked]
    automatic = [name.partition("=")[2] for name in names if name.startswith(f"{AUTOMATIC_KIND}=")]
    if not automatic:
        _apply(config, _from_specs(names, directories))
    elif len(automatic) == len(names):
        cards = (name for name in automatic if name != "none")
        _apply(config, _present(settings, cards, "failed to generate CDI spec: no device {}"))
    else:
        raise Failure(f"a device of kind {AUTOMATIC_KIND} cannot be requested with other CDI devices")


def _annotated(config: Object) -> list[str]:
    annotations = sorted(config.get("annotations", {}).items())
    return [name for key, value in annotations if key.startswith("cdi.k8s.io/") for name in value.split(",")]


def _requested(config: Object, settings: Object) -> list[str]:
    """What the mounts ask for, or else the variable. An empty name is the driver alone."""
    if settings["accepts_mounts"] and (mounted := _mounted(config)):
        return mounted
    process = config["process"]
    if not (settings["accepts_variable"] or "CAP_SYS_ADMIN" in process["capabilities"].get("bounding", ())):
        return []
    variables = dict(entry.partition("=")[::2] for entry in process.get("env", ()))
    is_old_image = variables.get("CUDA_VERSION") and not variables.get("NVIDIA_REQUIRE_CUDA")
    value = variables.get("NVIDIA_VISIBLE_DEVICES", "all" if is_old_image else "")
    names = [name.strip() for name in value.split(",") if name.strip()]
    if "void" in names:
        return []
    return next(({"all": ["all"], "none": [""]}[name] for name in names if name in ("all", "none")), names)


def _mounted(config: Object) -> list[str]:
    paths = [
        os.path.normpath(mount["destination"]) for mount in config["mounts"] if mount["source"] == "/dev/null"
    ]
    names = [
        path.removeprefix(_REQUEST_MOUNTS).strip("/") for path in paths if path.startswith(_REQUEST_MOUNTS)
    ]
    return [re.sub(r"^cdi/([^/]+/[^/=]+)[/=]", r"\1=", name) for name in names if name]


def _present(settings: Object, names: Iterable[str], complaint: str) -> list[Object]:
    """The edits for the driver and for these of the node's cards."""
    cards = {device["name"]: device["containerEdits"] for device in settings["present"]["devices"]}
    try:
        return [settings["present"]["containerEdits"], *(cards[name] for name in names)]
    except KeyError as error:
        raise Failure(complaint.format(error.args[0])) from error


def _from_specs(names: Sequence[str], directories: Sequence[Path]) -> list[Object]:
    import yaml  # Slow to import, and most containers never come here.

    known, common = {}, {}
    for path in (path for directory in directories for path in sorted(directory.glob("*"))):
        if path.suffix in (".json", ".yaml"):
            spec = yaml.safe_load(path.read_bytes())
            common[path] = spec.get("containerEdits", {})
            for device in spec["devices"]:
                known[f"{spec['kind']}={device['name']}"] = (path, device["containerEdits"])
    if unknown := [name for name in names if name not in known]:
        raise Failure(f"failed to inject CDI devices: unresolvable CDI devices {', '.join(unknown)}")
    paths = dict.fromkeys(known[name][0] for name in names)
    return [*(common[path] for path in paths), *(known[name][1] for name in names)]


def _apply(config: Object, all_edits: Iterable[Object]) -> None:
    process, linux = config["process"], config["linux"]
    for edits in all_edits:
        process["env"] += edits.get("env", ())  # Of two entries with one name, the last counts.
        for node in edits.get("deviceNodes", ()):
            number = Path(node.get("hostPath", node["path"])).stat().st_rdev
            device = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
            _replace(linux, "devices", "path", {"path": node["path"], "fileMode": 0o666, **device})
            rules = linux.setdefault("resources", {}).setdefault("devices", [])
            rules.append({"allow": True, "access": "rwm", **device})
        for mount in edits.get("mounts", ()):
            bind = {"destination": mount["containerPath"], "source": mount["hostPath"]}
            _replace(config, "mounts", "destination", bind | {"options": mount["options"]})
        for hook in edits.get("hooks", ()):
            command = {key: value for key, value in hook.items() if key != "hookName"}
            _replace(config.setdefault("hooks", {}), hook["hookName"], "args", command)


def _replace(parent: Object, name: str, key: str, item: Object) -> None:
    parent[name] = [other for other in parent.get(name, ()) if other.get(key) != item[key]] + [item]


def main(settings: str, *arguments: str) -> int:
    """containerd's shim gives each option as two arguments, and reports the last error in the log."""
    options = dict(itertools.pairwise(arguments))
    file = Path(options["--bundle"], "config.json")
    config = json.loads(file.read_bytes())
    try:
        modify(config, json.loads(Path(settings).read_bytes()))
    except (Failure, OSError) as error:
        with Path(options["--log"]).open("a") as log:
            print(json.dumps({"level": "error", "msg": f"error modifying OCI spec: {error}"}), file=log)
        return 1
    file.write_text(json.dumps(config))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
