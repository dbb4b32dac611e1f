"""Refuses values that could never match anything, since their policy would silently do nothing."""

import re
from collections.abc import Iterable

from gpuslice.api import selection
from gpuslice.text import spelling

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_LABEL_KEY = re.compile(r"([a-z0-9.-]+/)?[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)
_LONGEST_NAME = 63
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?", re.ASCII)


def models(values: Iterable[str]) -> None:
    for model in values:
        if not selection.words(model) or re.search(r"[*?|;,]", model):
            raise _not(model, "a model; write a list like [A10, L4], without wildcards")


def uuids(values: Iterable[str]) -> None:
    for uuid in values:
        if not re.fullmatch(r"[\w/-]+", uuid, re.ASCII):
            raise _not(uuid, "a card's UUID; list each in full, as `nvidia-smi -L` shows it")


def namespaces(values: Iterable[str]) -> None:
    for name in values:
        if not _NAMESPACE.fullmatch(name):
            raise _not(name, "a namespace; list each by its lower-case name, without wildcards")


def taint_keys(values: Iterable[str]) -> None:
    for key in values:
        if not _LABEL_KEY.fullmatch(key) or len(key.rpartition("/")[2]) > _LONGEST_NAME:
            fix = "write the key alone, such as nvidia.com/gpu, without a value or an effect"
            raise ValueError(f"tolerateTaints: {spelling.quote(key)} is not a taint's key; {fix}")


def labels(wanted: dict[str, str]) -> None:
    for key, value in wanted.items():
        if not _LABEL_KEY.fullmatch(key) or not _LABEL_VALUE.fullmatch(value):
            raise _not(f"{key}: {value}", "a label; write one exact value, such as `tier: online`")


def _not(value: str, expected: str) -> ValueError:
    return ValueError(f"{spelling.quote(value)} is not {expected}")
