"""Prints a policy as gpuslice understood it, one field to a line."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import inspect

from gpuslice.text import units

_FORMATS: dict[str, Callable[[int], str]] = {
    "MiB": units.format_mib,
    "s": units.format_seconds,
    "%": "{}%".format,
}


def fields(section: msgspec.Struct, prefix: str = "") -> Iterator[str]:
    """`limits.memory: 20Gi` and the like, for each field that is not at its default."""
    info = inspect.type_info(type(section))
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        value = getattr(section, field.name)
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if isinstance(value, msgspec.Struct):
            yield from fields(value, f"{prefix}{field.encode_name}.")
        elif value != default and field.name != "name":
            text = _FORMATS.get(_unit(field.type), _text)(value)
            yield f"{prefix}{field.encode_name}: {text}"


def _unit(info: inspect.Type) -> str:
    match info:
        case inspect.Metadata(extra_json_schema={"unit": str(unit)}):
            return unit
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, _)):
            return _unit(inner)
    return ""


def _text(value: Any) -> str:
    match value:
        case msgspec.Struct():
            return f"{{{', '.join(fields(value))}}}"
        case dict():
            return f"{{{', '.join(f'{key}: {item}' for key, item in sorted(value.items()))}}}"
        case tuple():
            return f"[{', '.join(map(_text, value))}]"
        case float():
            return str(value).removesuffix(".0")
        case bool():
            return str(value).lower()
    return str(value)
