"""A JSON Schema of the policy documents, for editors. `decoder` checks more than a schema can."""

from typing import Any

import msgspec

from policies.api import schema

Json = dict[str, Any]

_PATTERNS = {
    "MiB": r"^(0|[0-9]*\.?[0-9]+ *[KkMmGgTtPp][Ii]?[Bb]?)$",
    "margin": r"^(0|[0-9]*\.?[0-9]+ *(%|[KkMmGgTtPp][Ii]?[Bb]?))$",
    "%": r"^([1-9][0-9]?|100) *%?$",
    "s": r"^(0|([0-9]+(\.[0-9]+)? *[dhms] *)+)$",
}
# The decoder takes `010` and `true` as text where text belongs, but an editor's YAML parser does not.
_TEXT = ["string", "number", "boolean"]


def json_schema() -> Json:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpuslice policy",
        "type": "object",
        "required": ["apiVersion", "kind"],
        "properties": {"apiVersion": {"const": schema.API_VERSION}, "kind": {"enum": list(schema.KINDS)}},
        "allOf": [
            {"if": {"required": ["kind"], "properties": {"kind": {"const": name}}}, "then": _document(kind)}
            for name, kind in schema.KINDS.items()
        ],
    }


def _document(kind: type) -> Json:
    generated = msgspec.json.schema(kind)
    document = _as_written(generated, generated.pop("$defs"))
    document["properties"] = {"apiVersion": True, "kind": True, **document["properties"]}
    return document


def _as_written(node: Json, definitions: Json) -> Json:
    """msgspec describes values as they are held in memory. An editor needs them as people write them."""
    node = {keyword: value for keyword, value in node.items() if keyword not in ("default", "title")}
    if reference := node.pop("$ref", None):
        return _as_written(definitions[reference.rpartition("/")[2]] | node, definitions)
    if choices := node.pop("anyOf", None):
        (given,) = (choice for choice in choices if choice != {"type": "null"})
        return _as_written(given | node, definitions)
    if unit := node.get("unit"):
        described = {"description": node["description"]}
        bare = {"type": "integer", "minimum": 1, "maximum": 100} if unit == "%" else {"const": 0}
        return {"anyOf": [{"type": "string", "pattern": _PATTERNS[unit]}, bare], **described}
    if node.get("type") == "string":
        node["type"] = _TEXT
    for keyword in ("items", "propertyNames", "additionalProperties"):
        if node.get(keyword):
            node[keyword] = _as_written(node[keyword], definitions)
    if "properties" in node:
        node["properties"] = {
            name: _as_written(field, definitions) for name, field in node["properties"].items()
        }
    return node
