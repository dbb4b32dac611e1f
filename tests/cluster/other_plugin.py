"""Imitates another tool on node-1, from HAMi's and NVIDIA's source: KIND KUBECONFIG KUBELET_DIR UUID...

Like a DaemonSet's pod, it serves while the node has the label gpu=on. As `hami` it is the scheduler too.
"""

import collections
import pathlib
import sys
import time

from agent.node import kubelet_api, rpc
from gpuslice.k8s import kube

NODE = "/api/v1/nodes/node-1"
REGISTERED, ALLOCATED = "hami.io/node-nvidia-register", "hami.io/vgpu-devices-allocated"
CARD_MIB = 8192
IDS = {"hami": "{}-{}", "nvidia": "{}", "time-slicing": "{}::{}"}


def device_ids(kind, uuids):
    return {IDS[kind].format(uuid, number) for uuid in uuids for number in range(5 if kind == "hami" else 4)}


class Tool:
    def __init__(self, kind, kubeconfig, kubelet_dir, *uuids):
        self.kind, self.api, self.uuids = kind, kube.connect(kubeconfig), uuids
        self.directory = pathlib.Path(kubelet_dir, "device-plugins")
        self.server, self.bound = None, collections.deque()

    def step(self):
        node = self.api.get(NODE)["metadata"]
        wanted = node["labels"].get("gpu") == "on"
        if wanted and not self.server:
            self.start()
        elif self.server and not wanted:
            self.server = self.server.stop()
        if REGISTERED in node.get("annotations", {}) and self.server:
            self.schedule()

    def start(self):
        empty, options = kubelet_api.Empty, kubelet_api.DevicePluginOptions()
        methods = {
            "GetDevicePluginOptions": rpc.Unary(empty, lambda _: options),
            "ListAndWatch": rpc.Stream(empty, self.devices),
            "Allocate": rpc.Unary(kubelet_api.AllocateRequest, self.allocate),
        }
        self.server = rpc.Server(self.directory / "other.sock", kubelet_api.DEVICE_PLUGIN, methods)
        request = kubelet_api.RegisterRequest(
            version="v1beta1", endpoint="other.sock", resource_name="nvidia.com/gpu"
        )
        rpc.call(
            self.directory / "kubelet.sock", kubelet_api.REGISTRATION, "Register", request, empty, seconds=60
        )
        if self.kind == "hami":
            self.api.annotate(NODE, {REGISTERED: "[]"})

    def devices(self, _, gone):
        ids = device_ids(self.kind, self.uuids)
        yield kubelet_api.ListAndWatchResponse(
            devices=[kubelet_api.Device(ID=id_, health="Healthy") for id_ in ids]
        )
        gone.wait()

    def allocate(self, request):
        (container,) = request.container_requests
        variables = {"NVIDIA_VISIBLE_DEVICES": container.devices_ids[0].partition("::")[0]}
        if self.kind == "hami":  # It takes no notice of the IDs that the kubelet chose.
            uuid, mib = self.bound.popleft()
            variables = {
                "NVIDIA_VISIBLE_DEVICES": uuid,
                "CUDA_DEVICE_MEMORY_LIMIT_0": f"{mib}m",
                "CUDA_DEVICE_SM_LIMIT": "0",
            }
        return kubelet_api.AllocateResponse(
            container_responses=[kubelet_api.ContainerAllocateResponse(envs=variables)]
        )

    def schedule(self):
        """One pod at a time, once the node's status shows the plugin."""
        pods, used = self.api.get("/api/v1/pods")["items"], collections.Counter()
        for pod in pods:
            if ALLOCATED in pod["metadata"].get("annotations", {}):
                uuid, _, mib, _ = pod["metadata"]["annotations"][ALLOCATED].split(",")
                used[uuid] += int(mib)
        for pod in (pod for pod in pods if "nodeName" not in pod["spec"]):
            text = pod["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpumem", "0")
            mib = int(text.replace("k", "000"))
            uuid = next((uuid for uuid in self.uuids if used[uuid] + mib <= CARD_MIB), None)
            if mib and uuid and self.api.get(NODE)["status"]["allocatable"].get("nvidia.com/gpu", "0") != "0":
                name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
                self.bound.append((uuid, mib))
                metadata = {"name": name, "annotations": {ALLOCATED: f"{uuid},NVIDIA,{mib},0:;"}}
                path = f"/api/v1/namespaces/{namespace}/pods/{name}/binding"
                self.api.create(path, {"metadata": metadata, "target": {"name": "node-1"}})
                return


if __name__ == "__main__":
    tool = Tool(*sys.argv[1:])
    while True:
        tool.step()
        time.sleep(0.3)
