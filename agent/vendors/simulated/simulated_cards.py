"""Reads simulated cards from a YAML file that may be edited while the agent runs."""

import pathlib
import re
import uuid
from typing import Annotated

import msgspec
import yaml

from agent.model import cards
from gpuslice.api import records
from gpuslice.text import spelling, units, yaml_reader
from policies.codec import decoder

_UUID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}", re.ASCII)
_RUNTIME_WORDS = ("all", "none", "void")  # these and plain numbers mean something else to NVIDIA's runtime
_PROFILE = re.compile(r"([1-7])g\.([1-9]\d{0,3})gb", re.ASCII)
_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Number = Annotated[int, msgspec.Meta(ge=0, le=999)]


class _Card(msgspec.Struct):
    model: _Text
    memory: _Text  # unlike a size in a policy, it is rounded down, and may be plain bytes
    uuid: _Text | None = None
    healthy: _Text = "true"  # unlike in a policy, YAML's yes, no, on and off count too
    nvlink: _Number | None = None
    numa: _Number | None = None
    minor: _Number | None = None
    mig: tuple[_Text, ...] = ()


class _Document(msgspec.Struct):
    cards: tuple[_Card, ...]


class File:
    poll_seconds = 0.2

    def __init__(self, path: pathlib.Path, node: str) -> None:
        self._path = path
        self._node = node
        self._content: bytes | None = None
        self._cards: tuple[records.Card, ...] = ()

    def read(self) -> cards.Reading:
        try:
            content = yaml_reader.read_file(self._path, "check --cards")
            if content != self._content:
                self._cards, self._content = parse(content, str(self._path), self._node), content
        except yaml_reader.DocumentError as error:
            raise cards.CardsError(str(error)) from error
        return cards.Reading(self._cards)


def parse(content: bytes | str, source: str, node: str) -> tuple[records.Card, ...]:
    roots, reader = yaml_reader.compose(content, source), decoder.Reader(source)
    if len(roots) != 1:
        problem = f"it holds {len(roots)} documents; write one, such as cards: [{{model: A10, memory: 24Gi}}]"
        raise yaml_reader.DocumentError(source, None, problem)
    written = reader.document(roots[0], _Document, besides=()).cards
    _, items = reader.entries(roots[0], "")["cards"]
    if len(written) > records.MAX_CARDS:
        raise reader.error(items, "", f"{len(written)} cards are too many; keep {records.MAX_CARDS}")
    found: dict[str, records.Card] = {}
    offered: list[records.Card] = []
    for position, (entry, item) in enumerate(zip(written, items.value, strict=True)):
        card = _card(entry, f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{position}.{node}')}", reader, item)
        if card.minor is not None and any(other.minor == card.minor for other in found.values()):
            raise reader.error(item, "", f"two cards have the minor {card.minor}; change one")
        if found.setdefault(card.uuid, card) is not card:
            raise reader.error(item, "", f"two cards have the uuid {card.uuid!r}; change or remove one")
        offered += _instances(card, entry.mig, reader, item) or [card]
    if len(offered) > records.MAX_CARDS:
        raise reader.error(
            items, "", f"{len(offered)} cards and instances are too many; keep {records.MAX_CARDS}"
        )
    return tuple(offered)


def _instances(
    card: records.Card, profiles: tuple[str, ...], reader: decoder.Reader, item: yaml.Node
) -> list[records.Card]:
    """As on a real card, an instance keeps its UUID for as long as it keeps its profile and its place."""
    found, slices, memory_mib = [], 0, 0
    for text in profiles:
        place = reader.entries(item, "")["mig"][1], "cards.mig"
        if not (profile := _PROFILE.fullmatch(text.lower())):
            raise reader.error(*place, f"{spelling.quote(text)} is not a profile; write one such as 3g.40gb")
        name = f"{records.MIG}-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{profile[0]}.{slices}.{card.uuid}')}"
        size_mib, mig = int(profile[2]) * 1024, records.Mig(card.uuid, int(profile[1]))
        slices, memory_mib = slices + mig.slices, memory_mib + size_mib
        if slices > mig.parent_slices or memory_mib > card.memory_mib:
            has = f"{mig.parent_slices}g and {units.format_mib(card.memory_mib)}"
            raise reader.error(
                *place, f"{spelling.quote(text)} does not fit, as the card has {has}; remove it"
            )
        model = f"{card.model} {records.MIG} {profile[0]}"
        found.append(
            msgspec.structs.replace(card, uuid=name, model=model, memory_mib=size_mib, nvlink=None, mig=mig)
        )
    return found


def _card(entry: _Card, default_uuid: str, reader: decoder.Reader, item: yaml.Node) -> records.Card:
    def invalid(key: str, problem: str) -> yaml_reader.DocumentError:
        _, value = reader.entries(item, "")[key]
        return reader.error(value, f"cards.{key}", f"{spelling.quote(value.value)} {problem}")

    name, size = entry.uuid or default_uuid, entry.memory
    if not _UUID.fullmatch(name) or name.isdecimal() or name in _RUNTIME_WORDS:
        raise invalid("uuid", "cannot name a card; write one like GPU-1a2b, or leave it out")
    if (healthy := yaml.SafeLoader.bool_values.get(entry.healthy.lower())) is None:
        raise invalid("healthy", "is not valid; write true or false")
    try:
        mib = units.parse_quantity(size) // units.MIB
    except units.QuantityError as error:
        raise invalid("memory", "is not a quantity; write one such as 24Gi") from error
    if not 1 <= mib <= records.MAX_MIB:
        lacks_unit = size.isdecimal() and not mib and int(size)
        fix = f"did you mean {size}Mi?" if lacks_unit else "write it like 24Gi"
        raise invalid("memory", f"is not between 1Mi and 1Pi; {fix}")
    problem = "" if healthy else "the cards file says healthy: false"
    return records.Card(name, entry.model, mib, healthy, entry.nvlink, entry.numa, problem, minor=entry.minor)
