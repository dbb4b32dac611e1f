"""`make test-image`: builds deploy/Dockerfile, installs the chart from that image and runs the demo."""

import argparse
import functools
import shutil
import sys
import tempfile
from pathlib import Path

from deploy import image
from deploy.local import cluster, demo, messages, shell
from deploy.local.components import containerd
from gpuslice.api import names
from gpuslice.text import units

# As OpenShift runs a pod: a user that the image does not know, in the root group.
_ANY_USER = {"spec": {"template": {"spec": {"securityContext": {"runAsUser": 1000680000, "runAsGroup": 0}}}}}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m deploy.image", description=__doc__)
    parser.add_argument("--base", help="the base image, as buildah names it; else mmdebstrap makes one")
    arguments = parser.parse_args()
    with shell.exiting_cleanly():
        options = cluster.Options(kubelet="real")
        with tempfile.TemporaryDirectory() as work:
            archive = Path(work, "image.tar")
            image.write(archive, arguments.base or image.debian_base())
            messages.say(f"the image has {archive.stat().st_size // units.MIB} MiB, uncompressed")
            with cluster.running(options) as running:
                _install(running, archive)
                demo.run(running)
        return 0


def _install(local: cluster.Cluster, archive: Path) -> None:
    assert local.release
    local.release.uninstall()
    containerd.load_image(local.processes, functools.partial(shutil.copyfile, archive))
    messages.say(f"installing the chart from {image.REPOSITORY}:{image.TAG}")
    local.release.apply(f"--set=image.repository={image.REPOSITORY},image.tag={image.TAG}")
    local.wait_ready()
    messages.say("restarting the webhook and the scheduler under another user ID")
    deployments = f"/apis/apps/v1/namespaces/{names.NAMESPACE}/deployments"
    for deployment in local.api.get(deployments)["items"]:
        local.api.patch(f"{deployments}/{deployment['metadata']['name']}", _ANY_USER)
    local.wait_ready()


if __name__ == "__main__":
    sys.exit(main())
