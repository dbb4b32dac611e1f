"""A request in the pod's own `spec.resources` replaces its containers' sum, resource by resource."""

import msgspec
import pytest

from gpuslice.api import objects, pod_allocations

ONE = {"name": "main", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}}
BOTH = {"requests": {"cpu": "8", "memory": "4Gi"}}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"containers": [{"name": "main"}], "resources": BOTH}, (8000, 4096)),
        ({"containers": [ONE, ONE], "resources": BOTH}, (8000, 4096)),
        ({"containers": [ONE, ONE], "resources": {"requests": {"cpu": "8"}}}, (8000, 2048)),
        ({"containers": [ONE], "resources": {"requests": {"memory": "4Gi"}}}, (1000, 4096)),
        ({"containers": [ONE], "resources": BOTH, "overhead": {"cpu": "250m"}}, (8250, 4096)),
        ({"containers": [ONE], "resources": {"limits": {"cpu": "8"}}}, (1000, 1024)),
    ],
)
def test_what_a_pod_requests_of_its_node(spec, expected):
    assert pod_allocations.host_request(msgspec.convert(spec, objects.PodSpec)) == expected
