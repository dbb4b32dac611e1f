"""Reads YAML nodes as the types of the schema, with errors that give the field, the line and the fix.

The schema decides what a scalar is, not YAML: a namespace called `no` or `010` stays that text.
"""

import re
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from gpuslice import documents, spelling

T = TypeVar("T")


class Reader:
    def __init__(self, source: str) -> None:
        self._source = source

    def error(self, node: yaml.Node, path: str, problem: str) -> documents.DocumentError:
        return documents.DocumentError(
            self._source, documents.line_of(node), f"{path}: {problem}" if path else problem
        )

    def entries(self, node: yaml.Node, path: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's key and value nodes by name, with `<<` merged in."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, path, f"found {_describe(node)}; write `key: value` lines")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.value != "<<":
                merged[key.value] = (key, value)
                continue
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = self.entries(base, path) | merged
        return merged

    def text(self, node: yaml.Node, path: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, path, f"found {_describe(node)}; write a single value")
        return str(node.value).strip()

    def word(self, node: yaml.Node, path: str, valid: list[str]) -> str:
        text = self.text(node, path)
        if text not in valid:
            raise self.error(
                node, path, f"{spelling.quote(text)} is not valid; {spelling.advice(text, valid)}"
            )
        return text

    def document(self, node: yaml.Node, kind: type[T], *, besides: tuple[str, ...]) -> T:
        """Reads a whole document, passing over the keys in `besides`."""
        info = inspect.type_info(kind)
        assert isinstance(info, inspect.StructType)
        result: T = self._section(node, info, "", besides)
        return result

    def _value(self, node: yaml.Node, info: inspect.Type, path: str) -> Any:
        match info:
            case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
                return self._value(node, inner, path)
            case inspect.StructType():
                return self._section(node, info, path)
            case inspect.DictType():
                entries = self.entries(node, path).items()
                return {
                    self._value(key, info.key_type, path): self._value(
                        each, info.value_type, f"{path}.{name}"
                    )
                    for name, (key, each) in entries
                }
            case inspect.VarTupleType():
                return tuple(self._value(item, info.item_type, path) for item in self._items(node, path))
            case inspect.LiteralType():
                return self.word(node, path, [str(each) for each in info.values])
            case inspect.BoolType():
                return self.word(node, path, ["true", "false"]) == "true"
            case inspect.IntType():
                return self._integer(node, path)
            case inspect.StrType():
                return self._string(node, info, path)
        raise TypeError(f"the schema's {path} has a type that cannot be read: {info}")

    def _section(
        self, node: yaml.Node, info: inspect.StructType, path: str, besides: tuple[str, ...] = ()
    ) -> Any:
        fields = {field.encode_name: field for field in info.fields}
        values = {}
        for name, (key, value) in self.entries(node, path).items():
            if name in besides:
                continue
            if name not in fields:
                problem = (
                    f"unknown field {spelling.quote(name)}; {spelling.advice(name, [*fields, *besides])}"
                )
                raise self.error(key, path, problem)
            if not documents.is_null(value):
                values[fields[name].name] = self._value(
                    value, fields[name].type, f"{path}.{name}".lstrip(".")
                )
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise self.error(node, path, f"{name!r} is missing; add it")
        try:
            return info.cls(**values)
        except (ValueError, msgspec.ValidationError) as error:
            raise self.error(node, path, str(error)) from error

    def _items(self, node: yaml.Node, path: str) -> list[yaml.Node]:
        if not isinstance(node, yaml.SequenceNode):
            example = node.value if isinstance(node, yaml.ScalarNode) else "a, b"
            raise self.error(node, path, f"found {_describe(node)}; write a list, such as [{example[:80]}]")
        return list(node.value)

    def _integer(self, node: yaml.Node, path: str) -> int:
        text = self.text(node, path)
        if not re.fullmatch(r"[+-]?\d{1,12}", text, re.ASCII):
            raise self.error(
                node, path, f"{spelling.quote(text)} is not a whole number; write one such as 10"
            )
        return int(text)

    def _string(self, node: yaml.Node, info: inspect.StrType, path: str) -> str:
        text = self.text(node, path)
        if info.min_length and not text:
            raise self.error(node, path, "the value is empty; fill it in or remove it")
        if info.max_length and len(text) > info.max_length:
            raise self.error(
                node, path, f"{spelling.quote(text)} is too long; use {info.max_length} characters"
            )
        return text


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return spelling.quote(node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
