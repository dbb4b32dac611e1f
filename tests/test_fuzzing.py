"""Mangled input for every parser and route: each gives its own clear error, and never another exception.

FUZZ_ROUNDS runs it for longer, on other inputs.
"""

import contextlib
import json
import os
import pathlib
import random
import types

import msgspec
import pytest

from extender.serve import evictor, routes
from gpuslice.api import names, records
from gpuslice.text import units, yaml_reader
from policies.codec import loader
from tests import builders, fake_api
from tests.extender.helpers import World
from tests.webhook import helpers
from webhook import dialects
from webhook.offline import manifests
from webhook.serve import reviews

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
ROOT = pathlib.Path(__file__).parents[1]
SPLINTERS = [
    *"{}[]:,-&*!|>%@`'\"#=?.+ \t\n\\\0\x85\u2028\u00b2\u0664\ud800",
    *(
        "<<: ",
        "&a ",
        "*a",
        "!!binary ",
        "!!int ",
        "!!float ",
        "!!set ",
        "---\n",
        "null",
        "true",
        "0x",
        "0o",
        "1:2",
    ),
    *(
        "e99",
        "e-99",
        "E",
        "Gi",
        "m",
        "NaN",
        ".inf",
        "-1",
        "0",
        "9" * 30,
        "9" * 5000,
        "1_0",
        "\\ud800",
        "\\u0000",
    ),
]
VALUES = [None, True, -1, 0.5, 10**30, "", "x", "9" * 50, "1e99", [], {}, [None], {"": {}}, [{}]]


def mangled(rng, text):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        other = rng.randrange(len(text) + 1)
        piece = rng.choice([rng.choice(SPLINTERS), rng.choice(SPLINTERS), text[other : other + 20], ""])
        text = text[:start] + piece + text[start + rng.choice([0, 0, 1, 5]) :]
    return text


def damaged(rng, value):
    """The same JSON with one value, at any depth, replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = damaged(rng, value[key])
        return copy
    return mangled(rng, value) if isinstance(value, str) and rng.random() < 0.7 else rng.choice(VALUES)


@pytest.fixture
def rng():
    return random.Random(ROUNDS)


def outcomes(parse, inputs, error):
    """Both must occur, or the inputs would prove little."""
    accepted = 0
    for text in inputs:
        with contextlib.suppress(error):
            parse(text)
            accepted += 1
    assert 0 < accepted < len(inputs)


def test_quantities(rng):
    texts = [mangled(rng, rng.choice(["4Gi", "1.5 GiB", "500m", "1e3"])) for _ in range(10 * ROUNDS)]
    outcomes(lambda text: units.parse_quantity(units.size_as_quantity(text)), texts, units.QuantityError)


def test_policies(rng):
    seeds = [path.read_text() for path in sorted(ROOT.glob("policies/examples/*.yaml"))]
    texts = [mangled(rng, rng.choice(seeds)) for _ in range(3 * ROUNDS)]
    outcomes(lambda text: loader.load(text, "f"), texts, yaml_reader.DocumentError)


def test_manifests(rng):
    seeds = [path.read_text() for path in sorted(ROOT.glob("examples/**/*.yaml"))]
    texts = [mangled(rng, rng.choice(seeds)).encode(errors="replace") for _ in range(2 * ROUNDS)]
    outcomes(lambda text: manifests.find(text, "f"), texts, yaml_reader.DocumentError)


def test_records(rng):
    seeds = {
        records.Intent: builders.pod(builders.ask(5, models=("a",))).metadata.annotations[names.INTENT],
        records.Inventory: builders.node("n", 8).metadata.annotations[names.INVENTORY],
        records.Placement: records.encode(records.Placement({"c": (records.Share("u", 1),)})),
    }
    for kind, seed in seeds.items():
        texts = [mangled(rng, seed) for _ in range(ROUNDS)]
        outcomes(lambda text, kind=kind: records.decode(kind, text), texts, records.RecordError)


def test_annotations_and_resources_at_admission(rng, caplog):
    seeds = {
        names.REQUEST: "memory=4 GiB,core=30%,cards=2",
        names.SPLIT: "app=3,side=1.5",
        names.MODELS: "A10,L4",
        names.UUIDS: "GPU-1,GPU-2",
        names.ASKED: '{"v":1,"containers":{"app":{"wrote":{},"resources":{"nano-gpu/gpu-percent":"1"}}}}',
        **dict.fromkeys((*dialects.ANNOTATIONS, *sorted(dialects.CHOICES)), "0.5"),
    }
    verdicts = set()
    for _ in range(5 * ROUNDS):
        limits = {rng.choice([*dialects.RESOURCES, names.MEMORY, names.CORE]): mangled(rng, "2")}
        pod = helpers.pod(helpers.container(other=rng.choice([{}, limits])), helpers.container("side"))
        keys = [names.REQUEST, names.SPLIT] if rng.random() < 0.4 else rng.sample(sorted(seeds), 2)
        pod["metadata"]["annotations"] = {
            key: rng.choice([seeds[key], mangled(rng, seeds[key])]) for key in keys
        }
        verdicts.add(helpers.respond(pod)["allowed"])
        assert "admission failed" not in caplog.text, pod
        caplog.clear()
    assert verdicts == {True, False}


def test_the_webhooks_routes(rng, caplog):
    pod = helpers.pod(helpers.container(core=5)) | {
        "spec": {"nodeName": "n", "containers": [helpers.container(core=5)]}
    }
    pod["spec"]["affinity"] = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{}]}}
    }
    edit = {"metadata": {"name": "p", "labels": {names.POLICY: ""}}, "data": {"p.yaml": "kind: Settings"}}
    seeds = [
        helpers.review(pod),
        helpers.review({"spec": {"template": pod}}, kind={"kind": "Job"}),
        helpers.review(edit),
    ]
    for _ in range(3 * ROUNDS):
        body = json.dumps(damaged(rng, json.loads(rng.choice(seeds)))).encode()
        checked = reviews.answer_edit(body, lambda config_map: loader.locate(config_map.data, "f"))
        for answer in (reviews.answer(body, helpers.NO_POLICIES), checked):
            assert json.loads(answer)["response"]["allowed"] in (True, False)
        assert "Traceback" not in caplog.text, body
        caplog.clear()


def test_the_extenders_routes(rng):
    world = World(builders.node("n", 4096, 4096))
    service = types.SimpleNamespace(scheduler=world.scheduler, behind=lambda: None)
    service.preemptor = evictor.Preemptor(fake_api.Server().client, world.scheduler, "test")
    client = routes.create_app(service).test_client()
    asked = builders.pod(builders.ask(5), builders.ask(percent=5), priority=1)
    asked.spec.containers[0].resources.requests = {"cpu": "1", "memory": "1Gi"}
    asked.spec.affinity = {"nodeAffinity": {}}
    seed = {
        "Pod": msgspec.to_builtins(asked),
        "NodeNames": ["n"],
        "NodeNameToMetaVictims": {"n": {"Pods": [{"UID": "u"}]}},
    }
    statuses = set()
    for _ in range(2 * ROUNDS):
        body = damaged(rng, seed)
        answer = client.post(rng.choice(["/filter", "/prioritize", "/preempt"]), data=json.dumps(body))
        assert answer.status_code == 200 or "not what a kube-scheduler" in answer.json["Error"], body
        statuses.add(answer.status_code)
        world.scheduler.expire(float("inf"))
    assert statuses == {200, 400}


def test_a_config_map_whose_data_is_not_text_is_left_to_the_api_server(caplog):
    body = helpers.review({"metadata": {"labels": {names.POLICY: ""}}, "data": {"p.yaml": {}}})
    response = json.loads(reviews.answer_edit(body, lambda _: None))["response"]
    assert (response["allowed"], caplog.text) == (True, "")
    assert "cannot read this ConfigMap" in response["warnings"][0]
