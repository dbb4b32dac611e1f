"""One card, filled and freed in every way that a pod can end: fifty times, or CHURN_ROUNDS times."""

import itertools
import json
import os
import random
import time

import pytest

from tests.cluster import workspace
from tests.cluster.workspace import container, pod

pytestmark = pytest.mark.long

_TWENTY = ["force-deleted"] * 10 + ["deleted while binding"] * 5 + ["deleted"] * 3 + ["fails"] * 2
ENDINGS = list(itertools.islice(itertools.cycle(_TWENTY), int(os.environ.get("CHURN_ROUNDS", "50"))))
FOREIGN = {"example.com/sidecar-status": '{"v":7}', "ALIYUN_COM_GPU_MEM_IDX": "3", "example.com/intent": "x"}


@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("real_kubelet")
def test_a_card_that_is_filled_and_freed_again_and_again_leaks_nothing(space):
    (uuid,) = space.use_cards("4096Mi")
    rng = random.Random(200)
    started = json.loads(space.cluster.get("extender", "/ledger"))["started"]
    for number, ending in enumerate(rng.sample(ENDINGS, len(ENDINGS))):
        # A name that was freed at once is used again at once, as a StatefulSet would.
        name = "reused" if ending in ("force-deleted", "deleted while binding") else f"round-{number}"
        script = "env; echo started; exit 1" if ending == "fails" else workspace.RUN
        annotations = FOREIGN if rng.random() < 0.3 else {}
        space.create(
            pod(
                name,
                container(script=script, memory="4096Mi"),
                annotations=annotations,
                restartPolicy="Never",
            )
        )
        if ending == "deleted while binding":
            time.sleep(rng.uniform(0, 0.04))
            space.delete(name, force=True)
            continue
        assert space.sees(name) == [(uuid, 4096, 0)], f"round {number}"
        if ending != "fails":
            space.delete(name, force=ending == "force-deleted")

    workspace.until(lambda: not space.ledger(), lambda: f"an empty ledger: {space.ledger()}")
    assert [event["message"] for event in space.events(reason="UnexpectedAdmissionError")] == []
    assert json.loads(space.cluster.get("extender", "/ledger"))["started"] == started
