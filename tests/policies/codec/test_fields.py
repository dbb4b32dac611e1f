"""Values, the examples and the published schema."""

import json
import pathlib

import jsonschema
import msgspec
import pytest
import yaml

from gpuslice.text import yaml_reader
from policies.api import schema
from policies.codec import json_schema, loader, printer

ROOT = pathlib.Path(__file__).parents[3]
EXAMPLES = sorted((ROOT / "policies" / "examples").glob("*.yaml"))
PUBLISHED = json.loads((ROOT / "docs" / "policy.schema.json").read_text())


def document(kind, body):
    return f"apiVersion: gpuslice.io/v1\nkind: {kind}Policy\nname: p\n{body}"


@pytest.mark.parametrize(
    ("text", "mib"), [("20Gi", 20480), ("4 GiB", 4096), ("1.5Gi", 1536), ("1G", 954), ("0", 0)]
)
def test_sizes(text, mib):
    text = document("Card", f"reserve: {text}")
    assert loader.load(text, "f")[0].reserve == mib
    jsonschema.validate(yaml.safe_load(text), PUBLISHED)


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("Card", "reserve: 20", "reserve: '20' has no unit; did you mean 20Gi?"),
        ("Card", "reserve: 512", "did you mean 512Mi?"),
        ("Card", "reserve: 512m", "less than 1Mi"),
        ("Card", "reserve: -1Gi", "is negative"),
        ("Card", "overcommit: {core: 0.5}", "overcommit.core: 0.5 is too small; write at least 1"),
        ("Card", "overcommit: {core: .nan}", "is not a number"),
        ("Card", "maxContainers: 2000", "write at most 1024"),
        ("Card", "match: {models: [A1*]}", "without wildcards"),
        ("Card", "withdraw: ['GPU-1, GPU-2']", "not a card's UUID"),
        ("Placement", "require: {minMemory: 2Gi, maxMemory: 1Gi}", "minMemory 2Gi is above maxMemory 1Gi"),
        ("Placement", "require: {models: [A10], excludeModels: [a10]}", "both required and excluded"),
        ("Placement", "match: {namespaces: [team-*]}", "not a namespace"),
        ("Placement", "match: {podLabels: {tier: 'a,b'}}", "not a label"),
        ("Placement", "defaults: {core: 20}\nlimits: {core: 10}", "above limits.core 10"),
        ("Placement", "enforce: evcit", "did you mean 'evict'?"),
        ("Placement", "grace: 30", "grace: '30' is not a duration; did you mean 30s?"),
        ("Placement", "grace: -5s", "write one such as 30s"),
        ("Placement", "grace: 500ms", "write one such as 30s"),
        ("Placement", "tolerance: 10", "tolerance: '10' is neither a percent nor a size"),
        ("Placement", "tolerance: 10m", "less than 1Mi"),
        ("Placement", "require: {level: strict}", "use one of: driver, hard, mps, preload, watched"),
    ],
)
def test_a_bad_value_is_refused_with_the_fix(kind, body, message):
    with pytest.raises(yaml_reader.DocumentError) as raised:
        loader.load(document(kind, body), "f")
    assert message in str(raised.value)


@pytest.mark.parametrize(("text", "seconds"), [("0", 0), ("90s", 90), ("1.5m", 90), ("1h 30m", 5400)])
def test_durations(text, seconds):
    text = document("Placement", f"grace: {text}\ntolerance: 5 %")
    assert loader.load(text, "f")[0].grace == seconds
    jsonschema.validate(yaml.safe_load(text), PUBLISHED)


def test_a_boolean_may_be_in_capitals():
    assert loader.load(document("Card", "oneNamespace: TRUE"), "f")[0].one_namespace is True


def paths(kind, prefix=""):
    for field in msgspec.structs.fields(kind):
        section = schema.Idle if field.name == "idle" else type(field.default)
        if issubclass(section, msgspec.Struct):
            yield from paths(section, f"{prefix}{field.encode_name}.")
        elif field.name != "name":
            yield prefix + field.encode_name


@pytest.mark.parametrize("kind", schema.KINDS.values())
def test_the_examples_use_every_field(kind):
    policies = [policy for path in EXAMPLES for policy in loader.load(path.read_bytes(), path.name)]
    lines = [line for policy in policies if isinstance(policy, kind) for line in printer.fields(policy)]
    assert {line.partition(":")[0] for line in lines} == set(paths(kind))


def test_the_published_schema_is_current():
    assert json_schema.json_schema() == PUBLISHED, "run: gpuslice policy schema > docs/policy.schema.json"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_schema_accepts_the_examples(path):
    for document in yaml.safe_load_all(path.read_text()):
        bare = (
            yaml.safe_load(document["data"]["policy.yaml"]) if document["kind"] == "ConfigMap" else document
        )
        jsonschema.validate(bare, PUBLISHED)


@pytest.mark.parametrize("body", ["stratgy: spread", "strategy: sprad", "limits: {memory: 20}"])
def test_the_schema_rejects_a_typo(body):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(document("Placement", body)), PUBLISHED)


def test_the_chart_takes_every_kind_and_every_setting():
    values = json.loads((ROOT / "deploy" / "chart" / "values.schema.json").read_text())["properties"]
    assert {*values["policies"]["items"]["properties"]["kind"]["enum"], "Settings"} == schema.KINDS.keys()
    fields = {field.encode_name for field in msgspec.structs.fields(schema.Settings)}
    assert values["settings"]["properties"].keys() >= fields - {"name"}
