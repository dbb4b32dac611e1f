"""Beside the GPU Operator, which labels every GPU node for its device plugin, whether that runs or not."""

from tests.cluster import workspace
from tests.cluster.workspace import container, pod

NODE = "/api/v1/nodes/node-1"
LABEL = "nvidia.com/gpu.deploy.device-plugin"
PLUGIN = "nvidia-device-plugin-daemonset"


def test_the_cards_are_left_out_only_while_the_operator_has_a_plugin(space):
    inventory = space.cluster.inventory
    daemonsets = f"/apis/apps/v1/namespaces/{space.name}/daemonsets"
    space.api.create(
        daemonsets, workspace.workload("DaemonSet", pod(PLUGIN, container(), nodeSelector={"no": "node"}))
    )
    space.api.patch(NODE, {"metadata": {"labels": {LABEL: "true"}}})
    try:
        workspace.until(lambda: not inventory().cards, "the cards to be left out")
        assert "devicePlugin.enabled=false" in inventory().left_out[0].reason
        space.api.delete(f"{daemonsets}/{PLUGIN}")
        space.check_placement(*space.run(pod("served", container(memory="1Gi"))))
        space.api.create(
            daemonsets, workspace.workload("DaemonSet", pod(PLUGIN, container(), nodeSelector={"no": "node"}))
        )
        workspace.until(lambda: not inventory().cards, "the cards to be left out again")
    finally:
        space.api.patch(NODE, {"metadata": {"labels": {LABEL: None}}})
        workspace.until(lambda: inventory().cards, "the cards to be back")
