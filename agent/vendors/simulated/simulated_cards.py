"""Simulated cards, from a YAML file that may be edited while the agent runs."""

import pathlib
import re
import uuid
from collections.abc import Sequence

import yaml

from agent.model import cards
from gpuslice.api import records
from gpuslice.text import spelling, units, yaml_reader

_EXAMPLE = "{model: NVIDIA A10, memory: 24Gi}"
_UUID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}", re.ASCII)
_NUMBERS = ("nvlink", "numa", "minor")
_RUNTIME_WORDS = ("all", "none", "void")  # these and plain numbers mean something else to NVIDIA's runtime


class File:
    poll_seconds = 0.2

    def __init__(self, path: pathlib.Path, node: str) -> None:
        self._path = path
        self._node = node
        self._content: bytes | None = None
        self._cards: tuple[records.Card, ...] = ()

    def read(self) -> cards.Reading:
        try:
            with self._path.open("rb") as file:
                content = file.read(yaml_reader.MAX_BYTES + 1)
            if content != self._content:
                self._cards, self._content = parse(content, str(self._path), self._node), content
        except OSError as error:
            raise cards.CardsError(f"cannot read {self._path}: {error.strerror}; check --cards") from error
        except yaml_reader.DocumentError as error:
            raise cards.CardsError(str(error)) from error
        return cards.Reading(self._cards)


def parse(content: bytes | str, source: str, node: str) -> tuple[records.Card, ...]:
    roots = yaml_reader.compose(content, source)
    if len(roots) != 1:
        problem = f"it holds {len(roots)} documents; write one, such as cards: [{_EXAMPLE}]"
        raise yaml_reader.DocumentError(source, None, problem)
    items = _fields(roots[0], source, required=["cards"], example=f"cards: [{_EXAMPLE}]")["cards"]
    if not isinstance(items, yaml.SequenceNode):
        raise _fault(source, items, f"cards must be a list, such as [{_EXAMPLE}]")
    if len(items.value) > records.MAX_CARDS:
        raise _fault(source, items, f"{len(items.value)} cards are too many; keep {records.MAX_CARDS}")
    found: dict[str, records.Card] = {}
    for position, item in enumerate(items.value):
        card = _card(item, source, f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{position}.{node}')}")
        if card.minor is not None and any(other.minor == card.minor for other in found.values()):
            raise _fault(source, item, f"two cards have the minor {card.minor}; change one")
        if found.setdefault(card.uuid, card) is not card:
            raise _fault(source, item, f"two cards have the uuid {card.uuid!r}; change or remove one")
    return tuple(found.values())


def _card(item: yaml.Node, source: str, default_uuid: str) -> records.Card:
    fields = _fields(item, source, required=["model", "memory"], optional=["uuid", "healthy", *_NUMBERS])
    name = _text(fields["uuid"], source, "uuid") if "uuid" in fields else default_uuid
    if not _UUID.fullmatch(name) or name.isdecimal() or name in _RUNTIME_WORDS:
        problem = f"uuid {spelling.quote(name)} cannot name a card; write one like GPU-1a2b, or leave it out"
        raise _fault(source, fields["uuid"], problem)
    healthy = yaml_reader.construct(fields["healthy"], source) if "healthy" in fields else True
    if not isinstance(healthy, bool):
        raise _fault(source, fields["healthy"], f"healthy is {spelling.quote(healthy)}; write true or false")
    model = _text(fields["model"], source, "model")
    nvlink, numa, minor = (_number(fields[key], source, key) if key in fields else None for key in _NUMBERS)
    problem = "" if healthy else "the cards file says healthy: false"
    memory_mib = _memory_mib(fields["memory"], source)
    return records.Card(name, model, memory_mib, healthy, nvlink, numa, problem, minor=minor)


def _number(value: yaml.Node, source: str, key: str) -> int:
    text = _text(value, source, key)
    if not re.fullmatch(r"[0-9]{1,3}", text):
        raise _fault(source, value, f"{key} is {spelling.quote(text)}; write a number such as 0")
    return int(text)


def _memory_mib(value: yaml.Node, source: str) -> int:
    text = _text(value, source, "memory")
    try:
        mib = units.parse_quantity(text) // units.MIB
    except units.QuantityError as error:
        raise _fault(
            source, value, f"memory {spelling.quote(text)} is not a quantity, such as 24Gi"
        ) from error
    if not 1 <= mib <= records.MAX_MIB:
        fix = (
            f"did you mean {text}Mi?" if text.isdecimal() and not mib and int(text) else "write it like 24Gi"
        )
        raise _fault(source, value, f"memory {text!r} is not between 1Mi and 1Pi; {fix}")
    return mib


def _text(value: yaml.Node, source: str, key: str) -> str:
    if not isinstance(value, yaml.ScalarNode) or yaml_reader.is_null(value) or not value.value.strip():
        raise _fault(source, value, f"{key} needs one plain value, as in {_EXAMPLE}")
    return str(value.value).strip()


def _fields(
    item: yaml.Node,
    source: str,
    *,
    required: Sequence[str],
    optional: Sequence[str] = (),
    example: str = _EXAMPLE,
) -> dict[str, yaml.Node]:
    if not isinstance(item, yaml.MappingNode):
        raise _fault(source, item, f"expected keys and values, such as {example}")
    yaml_reader.construct(item, source)  # also folds `<<` merges into the node
    valid = [*required, *optional]
    for key, _ in item.value:
        if key.value not in valid:
            problem = f"unknown key {spelling.quote(key.value)}; {spelling.advice(key.value, valid)}"
            raise _fault(source, key, problem)
    fields = {key.value: value for key, value in item.value}
    for name in required:
        if name not in fields:
            raise _fault(source, item, f"{name} is missing; add it, as in {example}")
    return fields


def _fault(source: str, where: yaml.Node, problem: str) -> yaml_reader.DocumentError:
    return yaml_reader.DocumentError(source, yaml_reader.line_of(where), problem)
