"""Reads the pod that an attach pod names as its target."""

import re

from gpuslice.api import names, objects
from gpuslice.k8s import kube
from webhook.model import refusals
from webhook.mutate import attach_pods

_POD_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def read(api: kube.Client, namespace: str, name: str) -> attach_pods.Target:
    if not _POD_NAME.fullmatch(name):
        fix = f"name a pod in the same namespace, and its container in {names.ATTACH_CONTAINER}"
        raise refusals.of_annotation(names.ATTACH_TO, name, f"is not a pod's name; {fix}")
    try:
        return api.read(kube.pod_path(objects.Metadata(name, namespace)), attach_pods.Target)
    except kube.ApiError as error:
        if error.status == 404:
            raise refusals.Refusal(f"there is no pod {name} in namespace {namespace} to attach to") from error
        raise refusals.Refusal(f"cannot read pod {name}: {error}; try again") from error
