import codecs
import pathlib

import pytest

from gpuslice.text import yaml_reader
from policies.api import policy_set, schema
from policies.codec import loader

HEAD = "apiVersion: gpuslice.io/v1\nkind: PlacementPolicy\nname: p\n"
EXAMPLES = sorted((pathlib.Path(loader.__file__).parents[1] / "examples").glob("*.yaml"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_every_example_loads(example):
    assert loader.load(example.read_bytes(), example.name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "stratgy: spread", "line 4: unknown field 'stratgy'; did you mean 'strategy'?"),
        (
            HEAD + "match:\n  namespace: [a]",
            "line 5: match: unknown field 'namespace'; did you mean 'namespaces'?",
        ),
        (
            HEAD + "containers: Together",
            "line 4: containers: 'Together' is not valid; did you mean 'together'?",
        ),
        (HEAD + "priority: high", "line 4: priority: 'high' is not a whole number"),
        (HEAD + "require: {models: A10}", "line 4: require.models: found 'A10'; write a list, such as [A10]"),
        (HEAD + "match: [a]", "line 4: match: found a list; write `key: value` lines"),
        (HEAD + "name: q", "line 4: duplicate key 'name', first on line 3"),
        (HEAD + "---\n" + HEAD, "line 5: the PlacementPolicy name 'p' is already used in f, line 1"),
        (HEAD + "match:\n\tnamespaces: [a]", "line 5: not valid YAML"),
        ("# \u2028\u2028\n" + HEAD + "match: {a: b\n", "line 8: not valid YAML"),
        (HEAD.replace("v1", "v2"), "line 1: apiVersion: 'gpuslice.io/v2' is not valid"),
        (HEAD.replace("name: p\n", ""), "line 1: 'name' is missing"),
        ("name: p", "line 1: 'apiVersion' is missing; add `apiVersion: gpuslice.io/v1`"),
    ],
)
def test_an_error_gives_the_line_the_value_and_the_fix(text, message):
    with pytest.raises(yaml_reader.DocumentError) as raised:
        loader.load(text, "f")
    assert f"f, {message}" in str(raised.value)


def test_an_error_inside_a_config_map_gives_the_key_and_the_line_of_the_file():
    body = "".join(f"    {line}\n" for line in (HEAD + "oops: 1").splitlines())
    with pytest.raises(yaml_reader.DocumentError, match=r"f, key a\.yaml, line 7: unknown field 'oops'"):
        loader.load(f"kind: ConfigMap\ndata:\n  a.yaml: |\n{body}", "f")


def test_values_that_yaml_would_turn_into_numbers_or_booleans_stay_text():
    (policy,) = loader.load(HEAD + "match: {namespaces: [no, 010], podLabels: {v: 1.10, on: true}}", "f")
    assert policy.match == schema.PodMatch(namespaces=("no", "010"), pod_labels={"v": "1.10", "on": "true"})


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"# café\n---\n{text}---\n".encode("cp1252"),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: f"```yaml\n{text}```\n",
    ],
    ids=["bom", "utf-16 and crlf", "windows-1252 and empty documents", "no-break spaces", "code fence"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(save):
    clean = HEAD + "require:\n  models: [A10]\n"
    assert loader.load(save(clean), "f") == loader.load(clean, "f")


@pytest.mark.parametrize(
    ("namespace", "labels", "winner"),
    [("other", {}, "all"), ("serving", {}, "a-serving"), ("serving", {"tier": "online", "x": "y"}, "online")],
)
def test_the_highest_priority_that_matches_wins_and_then_the_name(namespace, labels, winner):
    serving = schema.PodMatch(namespaces=("serving",))
    policies = policy_set.PolicySet(
        [
            schema.PlacementPolicy(name="all", priority=-1),
            schema.PlacementPolicy(name="b-serving", match=serving),
            schema.PlacementPolicy(name="a-serving", match=serving),
            schema.PlacementPolicy(
                name="online", priority=5, match=schema.PodMatch(pod_labels={"tier": "online"})
            ),
        ]
    )
    assert policies.placement_for(namespace, labels).name == winner
