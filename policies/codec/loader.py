"""Turns policy YAML, bare or inside a ConfigMap, into checked policies."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import yaml

from gpuslice.api import names
from gpuslice.text import spelling, yaml_reader
from policies.api import schema
from policies.codec import decoder

BINARY_DATA = "policies in binaryData are not read; save the file as UTF-8 and put it under data"
_WRAPPERS = ("ConfigMap", "List", "ConfigMapList")
_CONFIG_MAP_FIELDS = ("apiVersion", "kind", "metadata", "data", "binaryData", "immutable")
_INDEX = re.compile(r"\d+(-\d+)?")  # or a range of them

Entries = Mapping[str, tuple[yaml.Node, yaml.Node]]


class Located(NamedTuple):
    policy: schema.Policy
    source: str
    line: int


def load(content: bytes | str, source: str) -> list[schema.Policy]:
    """The policies of a file that holds policy documents, ConfigMaps, or both."""
    return unique(read(content, source)[0])


def read(content: bytes | str, source: str) -> tuple[list[Located], list[str]]:
    """A file's policies, and warnings about those that a cluster would pass over."""
    reader = decoder.Reader(source)
    found: list[Located] = []
    warnings: list[str] = []
    for root, entries in _objects(yaml_reader.compose(content, source), reader):
        if _kind(entries, reader) == "ConfigMap":
            found += locate(_data(entries, reader), source)
            warnings += (str(reader.error(root, "", warning)) for warning in _unseen(entries, reader))
        else:
            found.append(_policy(root, source))
    return found, warnings


def locate(data: Mapping[str, str], source: str) -> list[Located]:
    """The policies in the keys of a ConfigMap."""
    return [
        _policy(root, where)
        for key, text in sorted(data.items())
        for where in [f"{source}, key {key}"]
        for root in yaml_reader.compose(text, where)
    ]


def unique(found: Iterable[Located]) -> list[schema.Policy]:
    """Refuses two policies of one kind and name, or two Settings, since neither could be said to win."""
    seen: dict[tuple[type, str], Located] = {}
    for located in found:
        is_settings = isinstance(located.policy, schema.Settings)
        first = seen.setdefault((type(located.policy), "" if is_settings else located.policy.name), located)
        if first is not located:
            problem = (
                f"there are already Settings in {first.source}, line {first.line}; merge the two into one"
                if is_settings
                else f"the {type(located.policy).__name__} name {located.policy.name!r} is already used in "
                f"{first.source}, line {first.line}; rename one of them"
            )
            raise yaml_reader.DocumentError(located.source, located.line, problem)
    return [located.policy for located in seen.values()]


def card_indexes(found: Iterable[Located], known: Iterable[Located] = ()) -> list[yaml_reader.DocumentError]:
    """An error for each index that stands where a UUID belongs, unless `known` has it there too.

    Reading does not raise these: a stored ConfigMap may have one, and would lose all its policies.
    """
    old = {(located.policy.name, *place) for located in known for place in _indexes(located.policy)}
    return [
        yaml_reader.DocumentError(
            located.source,
            located.line,
            f"{field}: {spelling.quote(index)} is an index, which names no card in policy "
            f"{located.policy.name!r}; write the card's UUID, as `nvidia-smi -L` shows it",
        )
        for located in found
        for field, index in _indexes(located.policy)
        if (located.policy.name, field, index) not in old
    ]


def _indexes(policy: schema.Policy) -> list[tuple[str, str]]:
    lists = {}
    if isinstance(policy, schema.CardPolicy):
        lists = {"withdraw": policy.withdraw, "match.uuids": policy.match.uuids}
    elif isinstance(policy, schema.PlacementPolicy):
        lists = {"require.uuids": policy.require.uuids, "require.excludeUuids": policy.require.exclude_uuids}
    return [(field, uuid) for field, values in lists.items() for uuid in values if _INDEX.fullmatch(uuid)]


def _objects(roots: Iterable[yaml.Node], reader: decoder.Reader) -> Iterator[tuple[yaml.Node, Entries]]:
    for root in roots:
        entries = reader.entries(root, "")
        if _kind(entries, reader) not in ("List", "ConfigMapList"):
            yield root, entries
        elif "items" in entries and not yaml_reader.is_null(entries["items"][1]):
            yield from _objects(reader.items(entries["items"][1], "items"), reader)


def _kind(entries: Entries, reader: decoder.Reader) -> str:
    return reader.word(entries["kind"][1], "kind", [*schema.KINDS, *_WRAPPERS]) if "kind" in entries else ""


def _within(entries: Entries, name: str, reader: decoder.Reader) -> Entries:
    if name not in entries or yaml_reader.is_null(entries[name][1]):
        return {}
    return reader.entries(entries[name][1], name)


def _unseen(config_map: Entries, reader: decoder.Reader) -> Iterator[str]:
    metadata = _within(config_map, "metadata", reader)
    if names.POLICY not in _within(metadata, "labels", reader):
        yield f'gpuslice will not see this ConfigMap; add the label `{names.POLICY}: "true"`'
    namespace = reader.text(metadata["namespace"][1], "namespace") if "namespace" in metadata else ""
    if namespace not in ("", names.NAMESPACE):
        yield f"this ConfigMap is in {namespace!r}; it counts only in gpuslice's namespace, {names.NAMESPACE}"


def _data(config_map: Entries, reader: decoder.Reader) -> dict[str, str]:
    for name, (node, _) in config_map.items():
        if name not in _CONFIG_MAP_FIELDS:
            advice = spelling.advice(name, _CONFIG_MAP_FIELDS)
            raise reader.error(node, "", f"a ConfigMap has no field {spelling.quote(name)}; {advice}")
    for name, (node, _) in _within(config_map, "binaryData", reader).items():
        raise reader.error(node, f"binaryData.{name}", BINARY_DATA)
    data = {}
    for key, (_, value) in _within(config_map, "data", reader).items():
        if not isinstance(value, yaml.ScalarNode):
            raise reader.error(value, f"data.{key}", f"a ConfigMap holds text; write `{key}: |`")
        # Leading blank lines make the numbers in errors those of the file, not of the key.
        data[key] = "\n" * (yaml_reader.line_of(value) - (value.style != "|")) + value.value
    return data


def _policy(root: yaml.Node, source: str) -> Located:
    reader = decoder.Reader(source)
    entries = reader.entries(root, "")
    header = {}
    for name, valid in (("apiVersion", [schema.API_VERSION]), ("kind", list(schema.KINDS))):
        if name not in entries:
            raise reader.error(root, "", f"{name!r} is missing; add `{name}: {valid[0]}`")
        header[name] = reader.word(entries[name][1], name, valid)
    policy = reader.document(root, schema.KINDS[header["kind"]], besides=tuple(header))
    return Located(policy, source, yaml_reader.line_of(root))
