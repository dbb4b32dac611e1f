"""Runs inside a probe pod, and reports which GPU devices and libraries its container can use."""

import ctypes
import os
import pathlib
import platform

import msgspec

from gpuslice.api import names, records

CONTROL = "nvidiactl"

_LIBRARY_DIRECTORIES = (
    "usr/local/nvidia/lib64",  # GKE's, which the dynamic loader does not search
    f"usr/lib/{platform.machine()}-linux-gnu",
    "usr/lib64",
    "usr/lib",
    "usr/local/lib",
)
_NVML_NO_PERMISSION = 4
_NVML_UUID_BYTES = 96
# The kubelet cuts a termination message at 4096 bytes.
_MOST_CARDS, _LONGEST_TEXT = 16, 300


class Report(records.Value, frozen=True):
    opened: tuple[str, ...] = ()  # by their names in /dev
    refused: dict[str, str] = msgspec.field(default_factory=dict)  # each that would not open, with its error
    cards: str = ""
    library: str = ""
    library_problem: str = ""  # why it does not load
    nvml: tuple[str, ...] | None = None  # the cards that it lists
    nvml_problem: str = ""  # why it lists none, although it loads


def inspect(root: pathlib.Path = pathlib.Path("/")) -> Report:
    devices = sorted([*root.glob(f"dev/{CONTROL}"), *root.glob("dev/nvidia[0-9]*")])
    errors = {device.name: _open(device) for device in devices}
    library, loaded = _load(root, "libcuda.so")
    nvml = _load(root, "libnvidia-ml.so")[1]
    listed, nvml_problem = _list_cards(nvml) if isinstance(nvml, ctypes.CDLL) else (None, "")
    return Report(
        opened=tuple(name for name, error in errors.items() if not error),
        refused={name: error for name, error in errors.items() if error},
        cards=os.environ.get(names.CARDS_VARIABLE, "")[:_LONGEST_TEXT],
        library=library,
        library_problem=str(loaded)[:_LONGEST_TEXT] if isinstance(loaded, OSError) else "",
        nvml=listed,
        nvml_problem=nvml_problem,
    )


def _open(device: pathlib.Path) -> str:
    try:
        os.close(os.open(device, os.O_RDWR | os.O_NOCTTY))
    except OSError as error:
        return str(error.strerror)
    return ""


def _load(root: pathlib.Path, stem: str) -> tuple[str, ctypes.CDLL | OSError | None]:
    """Where the library is, and the library or why it does not load."""
    try:
        return f"{stem}.1", ctypes.CDLL(f"{stem}.1")
    except OSError:
        files = (file for folder in _LIBRARY_DIRECTORIES for file in sorted(root.glob(f"{folder}/{stem}*")))
        path = next((str(file) for file in files if file.exists()), "")
    try:
        return path, ctypes.CDLL(path) if path else None
    except OSError as error:
        return path, error


def _list_cards(nvml: ctypes.CDLL) -> tuple[tuple[str, ...] | None, str]:
    """Does not use pynvml, which finds the library only where the dynamic loader does."""
    nvml.nvmlErrorString.restype = ctypes.c_char_p
    count, handle, uuid = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(_NVML_UUID_BYTES)
    listed = []
    status = nvml.nvmlInitWithFlags(0) or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(0 if status else count.value):
        failure = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        if not (failure := failure or nvml.nvmlDeviceGetUUID(handle, uuid, _NVML_UUID_BYTES)):
            listed.append(uuid.value.decode())
        elif failure != _NVML_NO_PERMISSION:  # the count may include cards that this container cannot open
            status = failure
    if status:
        return None, nvml.nvmlErrorString(status).decode()
    return tuple(listed[:_MOST_CARDS]), ""
