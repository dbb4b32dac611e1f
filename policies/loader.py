"""Turns policy YAML, bare or inside a ConfigMap, into checked policies."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import yaml

from gpuslice import documents
from policies import reading, schema


class Located(NamedTuple):
    policy: schema.Policy
    source: str
    line: int


def load(content: bytes | str, source: str) -> list[schema.Policy]:
    """The policies of a file that holds policy documents, ConfigMaps, or both."""
    return unique(_file(content, source))


def locate(data: Mapping[str, str], source: str) -> list[Located]:
    """The policies in the keys of a ConfigMap."""
    return [
        _policy(root, where)
        for key, text in sorted(data.items())
        for where in [f"{source}, key {key}"]
        for root in documents.compose(text, where)
    ]


def unique(found: Iterable[Located]) -> list[schema.Policy]:
    """Refuses two policies of one kind and name, or two Settings, since neither could be said to win."""
    seen: dict[tuple[type, str], Located] = {}
    for each in found:
        is_settings = isinstance(each.policy, schema.Settings)
        first = seen.setdefault((type(each.policy), "" if is_settings else each.policy.name), each)
        if first is not each:
            problem = (
                f"there are already Settings in {first.source}, line {first.line}; merge the two into one"
                if is_settings
                else f"the {type(each.policy).__name__} name {each.policy.name!r} is already used in "
                f"{first.source}, line {first.line}; rename one of them"
            )
            raise documents.DocumentError(each.source, each.line, problem)
    return [each.policy for each in seen.values()]


def _file(content: bytes | str, source: str) -> Iterator[Located]:
    reader = reading.Reader(source)
    for root in documents.compose(content, source):
        entries = reader.entries(root, "")
        if "kind" in entries and reader.text(entries["kind"][1], "kind") == "ConfigMap":
            yield from locate(_data(entries, reader), source)
        else:
            yield _policy(root, source)


def _data(config_map: Mapping[str, tuple[yaml.Node, yaml.Node]], reader: reading.Reader) -> dict[str, str]:
    if "data" not in config_map or documents.is_null(config_map["data"][1]):
        return {}
    data = {}
    for key, (_, value) in reader.entries(config_map["data"][1], "data").items():
        if not isinstance(value, yaml.ScalarNode):
            raise reader.error(value, f"data.{key}", f"a ConfigMap holds text; write `{key}: |`")
        # Leading blank lines make the numbers in errors those of the file, not of the key.
        data[key] = "\n" * (documents.line_of(value) - (value.style != "|")) + value.value
    return data


def _policy(root: yaml.Node, source: str) -> Located:
    reader = reading.Reader(source)
    entries = reader.entries(root, "")
    header = {}
    for name, valid in (("apiVersion", [schema.API_VERSION]), ("kind", list(schema.KINDS))):
        if name not in entries:
            raise reader.error(root, "", f"{name!r} is missing; add `{name}: {valid[0]}`")
        header[name] = reader.word(entries[name][1], name, valid)
    policy = reader.document(root, schema.KINDS[header["kind"]], besides=tuple(header))
    return Located(policy, source, documents.line_of(root))
