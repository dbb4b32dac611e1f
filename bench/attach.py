"""The time that the real `kubectl gpuslice attach` takes, on the real kubelet, and that of `detach`."""

import json
import statistics
import time

import click

from bench.support import scale
from deploy.local import cluster
from deploy.local.artifacts import images
from gpuslice.api import names

_POD = {
    "metadata": {"name": "notebook", "annotations": {names.ATTACHABLE: "true"}},
    "spec": {"containers": [{"name": "main", "image": images.NAME}]},
}


def _timed(local: cluster.Cluster, *arguments: str, opens: bool) -> float:
    began = time.monotonic()
    local.kubectl("gpuslice", *arguments)
    seconds = time.monotonic() - began
    probe = local.kubectl("exec", "notebook", "--", "sh", "-c", "set -- /dev/nvidia?; : <$1", check=False)
    if opens != (probe.returncode == 0):
        raise click.ClickException(f"after {arguments[0]}, the card {'does not open' if opens else 'opens'}")
    return round(seconds, 2)


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(min=1), default=20)
def command(runs: int) -> None:
    attaches, detaches = [], []
    with cluster.running(cluster.Options(kubelet="real")) as local:
        local.api.create(scale.PODS, _POD)
        local.kubectl("wait", "--for=condition=Ready", "pod/notebook")
        for _ in range(runs):
            attaches.append(_timed(local, "attach", "notebook", "--memory=4Gi", opens=True))
            detaches.append(_timed(local, "detach", "notebook", opens=False))
    figures = {
        "attachSeconds": round(statistics.median(attaches), 2),
        "slowestAttachSeconds": max(attaches),
        "detachSeconds": round(statistics.median(detaches), 2),
        "slowestDetachSeconds": max(detaches),
    }
    click.echo(json.dumps({"benchmark": "attach", "runs": runs, **figures}))
