"""A short soak, with every kind of fault: `make bench NAME=soak` runs the long one."""

import pytest

from bench import soak
from bench.soaking import faults

pytestmark = pytest.mark.long


@pytest.mark.timeout(1800)
def test_the_ledger_stays_right_under_faults():
    result = soak.run(seed=7, pods=500, fault_count=38, plant_lost_pods=True)
    assert result["wrongCards"] == []
    counts = {count: result[count] for count in soak.MUST_BE_ZERO}
    assert counts == dict.fromkeys(counts, 0) | {"lostPods": 2}, result  # the two that were planted
    assert all(loss.startswith("planted-") for loss in result["losses"])
    assert result["realPods"] >= result["pods"] / 5 - 1
    assert result["podsVerified"].keys() == {"node-1", "others"}
    assert result["podsWithClaims"] > 0.4 * result["pods"]
    assert result["claimsVerified"] > 100
    assert (result["faults"], result["faultsByKind"][faults.BETWEEN_WRITES]) == (38, 1)
    assert result["teams"]["killsBetweenBindings"] == 2
    assert result["teams"]["evictions"] > 0
    assert all(result["upkeep"][kind] >= 3 for kind in ("grown", "shrunk", "drained", "moved"))


def test_an_upgrade_from_the_first_release_under_load_loses_no_pod():
    result = soak.run_upgrade(seed=7)
    assert result.pop("pods") > 30
    assert result.pop("evidence") == []
    assert set(result.values()) == {0}, result
