"""Reads the last good policies from a copy of their ConfigMap that a watch has brought."""

from gpuslice import kube, objects
from policies import lastgood, store


class _Copy(lastgood.Archive):
    def __init__(self, api: kube.Client, stored: objects.ConfigMap) -> None:
        super().__init__(api, stored.metadata.namespace)
        self._stored = stored

    def _read(self) -> objects.ConfigMap:
        return self._stored


def load(api: kube.Client, stored: objects.ConfigMap) -> dict[str, store.Data]:
    return _Copy(api, stored).load()
