"""What each way of writing the native resources means, and which are refused."""

import pytest

from gpuslice.api import names
from tests.webhook import helpers

mib, part = helpers.mib, helpers.part

READINGS = {
    "memory alone reserves no compute": ({"memory": "300Mi"}, [mib(300)]),
    "decimal units round up to a MiB": ({"memory": "1G"}, [mib(954)]),
    "a plain number is bytes": ({"memory": 2**20 + 1}, [mib(2)]),
    "an exponent": ({"memory": "2e9"}, [mib(1908)]),
    "memory as a percent": ({"memory_percent": 40}, [part(40)]),
    "compute alone takes as much memory": ({"core": 35}, [part(35, 35)]),
    "compute with its own memory percent": ({"core": 10, "memory_percent": 70}, [part(70, 10)]),
    "percent is both": ({"percent": 20}, [part(20, 20)]),
    "fields that agree": ({"percent": 20, "core": 20}, [part(20, 20)]),
    "a zero beside an amount is not given": ({"memory": "2Gi", "core": 0, "percent": 0}, [mib(2048)]),
    "exactly one card": ({"core": 100}, [part(100, 100)]),
    "whole cards and a remainder": ({"percent": 230}, [part(100, 100), part(100, 100), part(30, 30)]),
    "the API server's spelling of 1000": ({"core": "1k"}, [part(100, 100)] * 10),
    "memory follows compute": ({"core": 125, "memory": "10Gi"}, [mib(8192, 100), mib(2048, 25)]),
    "compute follows memory": ({"memory_percent": 150, "core": 30}, [part(100, 20), part(50, 10)]),
    "two percents over a card": ({"memory_percent": 120, "core": 170}, [part(100, 100), part(20, 70)]),
    "a sliver still gets memory": ({"core": 101, "memory": "10Mi"}, [mib(9, 100), mib(1, 1)]),
    "whole cards": ({"cards": 3}, [part(100, 100)] * 3),
    "the most cards": ({"cards": 64}, [part(100, 100)] * 64),
    "cards split evenly": ({"cards": 2, "core": 150}, [part(75, 75)] * 2),
    "an uneven split": ({"cards": 3, "memory": "1Gi", "core": 2}, [mib(342, 1), mib(341, 1), mib(341)]),
    "a fraction of a card": ({"cards": "250m"}, [part(25, 25)]),
    "a fraction over a card": ({"cards": "1.5"}, [part(100, 100), part(50, 50)]),
    "an eighth rounds down so that eight fit": ({"cards": "0.125"}, [part(12, 12)]),
    "a fraction that a float would lose": ({"cards": "0.29"}, [part(29, 29)]),
}

REFUSALS = {
    "memory without a unit": ({"memory": 8192}, ["8192", "8192Mi"]),
    "a small number without a unit": ({"memory": 8}, ["8Gi"]),
    "milli for mega": ({"memory": "512m"}, ["512m", "512Mi"]),
    "absurd memory": ({"memory": "4Ei"}, ["4Ei", "check the unit"]),
    "not a quantity": ({"memory": "4GB"}, ["4GB", "4Gi"]),
    "negative": ({"core": -5}, ["-5", "negative"]),
    "compute as a fraction": ({"core": "500m"}, ["500m", "did you mean 50?"]),
    "under a percent of a card": ({"cards": "5m"}, ["5m", "0.01"]),
    "too many cards": ({"cards": 65}, ["65", "64"]),
    "too many cards as a percent": ({"percent": 6401}, ["6401", "6400"]),
    "two kinds of memory": (
        {"memory": "1Gi", "memory_percent": 5},
        ["1Gi", names.MEMORY_PERCENT, "keep one"],
    ),
    "memory with a fraction": ({"memory": "1Gi", "cards": "0.5"}, ["0.5", f"{names.CORE}: 50"]),
    "fields that disagree": ({"percent": 20, "core": 30}, ["20", "30", "keep one"]),
    "more than the cards hold": ({"cards": 2, "core": 201}, ["201", "3 cards"]),
    "too little for the cards": ({"cards": 4, "memory": "3Mi"}, ["3Mi", "4Mi"]),
    "a slip in the name": ({"cores": 30}, ["cores", f"did you mean {names.CORE}?"]),
    "a name like none": ({"bandwidth": 1}, ["bandwidth", names.MEMORY, names.CARDS]),
    "a slip in the prefix": ({"other": {"gpuslice.com/core": "5"}}, ["gpuslice.com/core", names.CORE]),
    "NVIDIA's plugin too": ({"core": 5, "other": {"nvidia.com/gpu": "1"}}, ["nvidia.com/gpu", "keep one"]),
}


@pytest.mark.parametrize(("amounts", "asks"), READINGS.values(), ids=READINGS)
def test_reading(amounts, asks):
    admitted = helpers.admit(helpers.pod(helpers.container(**amounts)))
    assert helpers.intent_of(admitted).containers == {"app": tuple(asks)}


@pytest.mark.parametrize(("amounts", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_the_container_the_value_and_the_fix(amounts, words):
    message = helpers.refusal(helpers.pod(helpers.container("proxy"), helpers.container("model", **amounts)))
    assert [word for word in ["container 'model'", *words] if word not in message] == [], message


@pytest.mark.parametrize(
    ("amounts", "rewritten"),
    [
        ({"cards": "500m"}, {"percent": 50}),
        ({"core": "12500m", "memory": "4096Mi"}, {"core": 12, "memory": "4096Mi"}),
        ({"memory": "1181116006400m"}, {"memory": "1127Mi"}),
        ({"memory": "1G", "cards": 2}, {"memory": "1G", "cards": 2}),
    ],
)
def test_only_what_kubernetes_would_reject_is_rewritten(amounts, rewritten):
    admitted = helpers.admit(helpers.pod(helpers.container(other={"cpu": "500m"}, **amounts)))
    wanted = helpers.ours(rewritten) | {"cpu": "500m", names.SLOT: "1"}
    assert admitted["spec"]["containers"][0]["resources"] == {"limits": wanted, "requests": wanted}


@pytest.mark.parametrize(
    ("amounts", "warning"),
    [
        ({"cards": "125m"}, f"rounded down to {names.PERCENT}: 12"),
        ({"core": "7.5"}, f"rounded down to {names.CORE}: 7"),
        ({"cards": 0, "core": 5}, "0 is ignored"),
    ],
)
def test_a_reading_that_may_surprise_is_told(amounts, warning):
    (told,) = helpers.respond(helpers.pod(helpers.container(**amounts)))["warnings"]
    assert warning in told


def test_an_exact_fraction_needs_no_warning():
    assert "warnings" not in helpers.respond(helpers.pod(helpers.container(cards="500m")))


def test_a_request_must_equal_its_limit():
    container = helpers.container(memory="2Gi")
    container["resources"]["requests"][names.MEMORY] = "2048Mi"
    assert helpers.respond(helpers.pod(container))["allowed"]
    container["resources"]["requests"][names.MEMORY] = "1Gi"
    assert "2Gi under limits but 1Gi under requests" in helpers.refusal(helpers.pod(container))
    del container["resources"]["limits"]
    assert "put it under limits" in helpers.refusal(helpers.pod(container))
