"""Reads YAML nodes as the types of the schema, with errors that give the field, the line and the fix.

The schema decides what a scalar is, not YAML: a namespace called `no` or `010` stays that text.
"""

import math
import re
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

from gpuslice.api import records
from gpuslice.text import spelling, units, yaml_reader

T = TypeVar("T")

_BOOLEANS = ["true", "false"]


class Reader:
    def __init__(self, source: str) -> None:
        self._source = source

    def error(self, node: yaml.Node, path: str, problem: str) -> yaml_reader.DocumentError:
        return yaml_reader.DocumentError(
            self._source, yaml_reader.line_of(node), f"{path}: {problem}" if path else problem
        )

    def _invalid(self, node: yaml.Node, path: str, problem: str) -> yaml_reader.DocumentError:
        return self.error(node, path, f"{spelling.quote(self.text(node, path))} {problem}")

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
            raise self._invalid(node, path, f"is not valid; {spelling.advice(text, valid)}")
        return text

    def document(self, node: yaml.Node, kind: type[T], *, besides: tuple[str, ...]) -> T:
        """Reads a whole document, passing over the keys in `besides`."""
        info = inspect.type_info(kind)
        assert isinstance(info, inspect.StructType)
        result: T = self._section(node, info, "", besides)
        return result

    def _value(self, node: yaml.Node, info: inspect.Type, path: str) -> Any:
        match info:
            case inspect.Metadata(extra_json_schema={"unit": str(unit)}):
                readers = {"MiB": self._size, "s": self._seconds, "margin": self._margin, "%": self._percent}
                return readers[unit](node, path)
            case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
                return self._value(node, inner, path)
            case inspect.StructType():
                return self._section(node, info, path)
            case inspect.DictType(key_type=keys, value_type=values):
                return {
                    self._value(key, keys, path): self._value(value, values, f"{path}.{name}")
                    for name, (key, value) in self.entries(node, path).items()
                }
            case inspect.VarTupleType():
                return tuple(self._value(item, info.item_type, path) for item in self.items(node, path))
            case inspect.LiteralType():
                return self.word(node, path, [str(value) for value in info.values])
            case inspect.BoolType():
                text = self.text(node, path).lower()
                return (text if text in _BOOLEANS else self.word(node, path, _BOOLEANS)) == "true"
            case inspect.IntType():
                return self._bounded(self._integer(node, path), node, info, path)
            case inspect.FloatType():
                return self._bounded(self._decimal(node, path), node, info, path)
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
                fix = spelling.advice(name, [*fields, *besides])
                raise self.error(key, path, f"unknown field {spelling.quote(name)}; {fix}")
            if not yaml_reader.is_null(value):
                field = fields[name]
                values[field.name] = self._value(value, field.type, f"{path}.{name}".lstrip("."))
        for name, field in fields.items():
            if field.required and field.name not in values:
                raise self.error(node, path, f"{name!r} is missing; add it")
        try:
            return info.cls(**values)
        except (ValueError, msgspec.ValidationError) as error:
            raise self.error(node, path, str(error)) from error

    def items(self, node: yaml.Node, path: str) -> list[yaml.Node]:
        if not isinstance(node, yaml.SequenceNode):
            example = node.value if isinstance(node, yaml.ScalarNode) else "a, b"
            raise self.error(node, path, f"found {_describe(node)}; write a list, such as [{example[:80]}]")
        return list(node.value)

    def _integer(self, node: yaml.Node, path: str) -> int:
        text = self.text(node, path)
        if not re.fullmatch(r"[+-]?\d{1,12}", text, re.ASCII):
            raise self._invalid(node, path, "is not a whole number; write one such as 10")
        return int(text)

    def _decimal(self, node: yaml.Node, path: str) -> float:
        text = self.text(node, path)
        if not re.fullmatch(r"[+-]?(\d{1,12}(\.\d{0,20})?|\.\d{1,20})", text, re.ASCII):
            raise self._invalid(node, path, "is not a number; write one such as 1.5")
        return float(text)

    def _bounded(
        self, value: float, node: yaml.Node, info: inspect.IntType | inspect.FloatType, path: str
    ) -> float:
        if info.ge is not None and value < info.ge:
            raise self.error(node, path, f"{node.value} is too small; write at least {info.ge:g}")
        if info.le is not None and value > info.le:
            raise self.error(node, path, f"{node.value} is too large; write at most {info.le:g}")
        return value

    def _size(self, node: yaml.Node, path: str) -> int:
        """Rounded up to MiB as a request is, so that a limit of 20G lets a request of 20G pass."""
        text = self.text(node, path)
        try:
            size = units.parse_quantity(units.size_as_quantity(text))
        except units.QuantityError:
            raise self._invalid(node, path, "is not a size; write one such as 20Gi or 512Mi") from None
        if size < 0:
            raise self._invalid(node, path, "is negative; write a size such as 20Gi")
        if size and not text[-1].isalpha():
            in_bytes = units.format_mib(math.ceil(size / units.MIB))
            meant = in_bytes if size >= units.MIB else f"{text}{'Gi' if size < 256 else 'Mi'}"
            raise self._invalid(node, path, f"has no unit; did you mean {meant}?")
        if 0 < size < units.MIB:
            raise self._invalid(node, path, "is less than 1Mi; write the unit as Mi or Gi")
        if size > records.MAX_MIB * units.MIB:
            raise self._invalid(node, path, "is too large; check the unit, as in 20Gi")
        return math.ceil(size / units.MIB)

    def _seconds(self, node: yaml.Node, path: str) -> int:
        try:
            return units.parse_seconds(self.text(node, path))
        except units.QuantityError as error:
            raise self.error(node, path, str(error)) from None

    def _percent(self, node: yaml.Node, path: str) -> int:
        if not (percent := re.fullmatch(r"([1-9]\d?|100)\s*%?", self.text(node, path))):
            raise self._invalid(node, path, "is not a whole percent from 1 to 100; write one such as 5%")
        return int(percent[1])

    def _margin(self, node: yaml.Node, path: str) -> str:
        text = self.text(node, path)
        if percent := re.fullmatch(r"(\d{1,4}(?:\.\d{1,4})?) *%", text, re.ASCII):
            return f"{percent[1]}%"
        if text != "0" and not re.fullmatch(r"[\d.]+ *[A-Za-z]+", text, re.ASCII):
            raise self._invalid(node, path, "is neither a percent nor a size; write one such as 10% or 256Mi")
        return units.format_mib(self._size(node, path))

    def _string(self, node: yaml.Node, info: inspect.StrType, path: str) -> str:
        text = self.text(node, path)
        if info.min_length and not text:
            raise self.error(node, path, "the value is empty; fill it in or remove it")
        if info.max_length and len(text) > info.max_length:
            raise self._invalid(node, path, f"is too long; use {info.max_length} characters")
        return text


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return spelling.quote(node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a mapping"
