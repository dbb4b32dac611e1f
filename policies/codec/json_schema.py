"""A JSON Schema of the policy documents, for editors. The reader has the last word."""

from typing import Any

from msgspec import inspect

from policies.api import schema

Json = dict[str, Any]

_PATTERNS = {
    "MiB": r"^(0|[0-9]*\.?[0-9]+ *[KkMmGgTtPp][Ii]?[Bb]?)$",
    "margin": r"^(0|[0-9]*\.?[0-9]+ *(%|[KkMmGgTtPp][Ii]?[Bb]?))$",
    "s": r"^(0|([0-9]+(\.[0-9]+)? *[dhms] *)+)$",
}
# The reader takes `010` and `true` as text where text belongs, but an editor's YAML parser does not.
_TEXT = ["string", "number", "boolean"]
_DESCRIPTIONS = {
    "name": "Unique among the documents of this kind.",
    "priority": "The higher wins. Equal priorities go by name.",
    "namespaces": "Names of namespaces, without wildcards.",
    "namespaceLabels": "Labels that the pod's namespace must all have.",
    "podLabels": "Labels that the pod must all have.",
    "nodeLabels": "Labels that the card's node must all have.",
    "models": "Card models, by whole words: A10 is NVIDIA A10 and not A100.",
    "excludeModels": "Never cards of these models.",
    "uuids": "Only the cards with these UUIDs.",
    "excludeUuids": "Never the cards with these UUIDs.",
    "minMemory": "Only cards of at least this size, such as 24Gi.",
    "maxMemory": "Only cards of at most this size, such as 40Gi. 0 is no bound.",
    "strategy": "How nodes and cards are chosen. It overrides the pod's own choice.",
    "containers": "Whether a pod's containers share cards. `any` leaves it to the pod.",
    "memory": "Card memory, such as 20Gi.",
    "core": "Compute in percent, where 100 is one card.",
    "cards": "The number of cards.",
    "cpuOnlyPods": "Also place matching pods that ask for no GPU, so that they strand no cards.",
    "level": "Only cards on which this means holds containers to their shares.",
    "enforce": "What happens to a pod that uses more memory than it was granted. The default is report.",
    "tolerance": "How far over its share a container may be, such as 10% or 256Mi. The default is 5%.",
    "grace": "How long a container may be over before it is evicted, such as 30s. The default is 10s.",
    "mps": "Run an MPS daemon on the card, which caps each process's compute and memory.",
    "reserve": "Memory of each card that is never granted, such as 512Mi.",
    "Overcommit.memory": "1.5 grants one and a half times the card's memory.",
    "Overcommit.core": "2 grants twice the card's compute.",
    "maxContainers": "The most containers on one card. The default is 32.",
    "oneNamespace": "A card serves one namespace at a time.",
    "withdraw": "UUIDs of cards that take no new pods.",
    "exempt": "Pods that keep their own view of the cards.",
    "dialects": "The other tools whose requests are read. The default is all.",
    "units": "The unit of a dialect's memory, such as MiB, GiB or 10Mi.",
    "aliases": "The cluster's own resource names for whole cards.",
    "resource": "An extended resource name, such as example.com/a10.",
    "takeOverNvidiaGpu": "Read a plain nvidia.com/gpu as a request for whole cards.",
    "tolerateTaints": "Keys of the NoSchedule taints that GPU pods tolerate. The default is nvidia.com/gpu.",
}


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
    document = _type(inspect.type_info(kind))
    document["properties"] = {"apiVersion": True, "kind": True, **document["properties"]}
    return document


def _type(info: inspect.Type) -> Json:
    match info:
        case inspect.Metadata(extra={"unit": str(unit)}):
            return {"anyOf": [{"type": "string", "pattern": _PATTERNS[unit]}, {"const": 0}]}
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
            return _type(inner)
        case inspect.StructType():
            return _section(info)
        case inspect.DictType():
            keys = {"propertyNames": _type(info.key_type)}
            return {"type": "object", **keys, "additionalProperties": _type(info.value_type)}
        case inspect.VarTupleType():
            return {"type": "array", "items": _type(info.item_type)}
        case inspect.LiteralType():
            return {"enum": sorted(map(str, info.values))}
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.IntType() | inspect.FloatType():
            kind = "integer" if isinstance(info, inspect.IntType) else "number"
            return _given(type=kind, minimum=info.ge, maximum=info.le)
        case inspect.StrType():
            return _given(type=_TEXT, minLength=info.min_length, maxLength=info.max_length)
    raise TypeError(f"no JSON Schema for {info}")


def _section(info: inspect.StructType) -> Json:
    properties = {}
    for field in info.fields:
        name, described = field.encode_name, _type(field.type)
        if "description" not in described:
            described["description"] = _DESCRIPTIONS.get(f"{info.cls.__name__}.{name}") or _DESCRIPTIONS[name]
        properties[name] = described
    return _given(
        description=info.cls.__doc__,
        type="object",
        required=[field.encode_name for field in info.fields if field.required] or None,
        properties=properties,
        additionalProperties=False,
    )


def _given(**keywords: object) -> Json:
    return {name: value for name, value in keywords.items() if value is not None}
