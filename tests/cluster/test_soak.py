"""A short soak, with every kind of fault: `make bench NAME=soak` runs the long one."""

import pytest

from bench import soak

pytestmark = pytest.mark.long


@pytest.mark.timeout(1800)
def test_the_ledger_stays_right_under_faults():
    result = soak.run(seed=7, pods=600, fault_count=31)
    assert result["wrongCards"] == []
    assert [result[count] for count in ("wrongCard", "overCommitted", "leaked", "stuck")] == [0, 0, 0, 0], (
        result
    )
    assert result["podsVerified"].keys() == {"node-1", "others"}
    assert result["faults"] == 31
