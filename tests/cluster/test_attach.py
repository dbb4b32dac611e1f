"""Attaching on the real kubelet. Each card is a character device that containers are denied by default."""

import json
import re

import pytest
import yaml

from deploy.local import layout
from deploy.local.gpu_node import devices
from gpuslice.api import names, records
from tests.cluster.workspace import container, pod, until

pytestmark = [
    pytest.mark.usefixtures("real_kubelet"),
    pytest.mark.skipif(not devices.are_available(), reason="the cards' device nodes need virtual consoles"),
]

ATTACHABLE = {names.ATTACHABLE: "true"}
CARD = "/dev/nvidia1"  # the first card's: its minor is not its index


def gpuslice(space, *arguments, check=True):
    result = space.cluster.kubectl("gpuslice", *arguments, "-n", space.name, check=check)
    assert check or result.returncode == 1, result.stdout
    return result.stdout if check else result.stderr


def inside(space, script, name="notebook", which="main"):
    return space.cluster.kubectl(
        "exec", "-n", space.name, name, "-c", which, "--", "sh", "-c", script, check=False
    )


def opens(space, which="main", name="notebook"):
    """Through the card's node, and through one that the container makes, which only the cgroup can stop."""
    number = f"{devices.MAJOR} {devices.CONSOLES[CARD.removeprefix('/dev/')]}"
    script = (
        f"[ -e /dev/own ] || mknod /dev/own c {number}; for d in {CARD} /dev/own; do (: <$d) && echo $d; done"
    )
    return {f"{CARD}\n/dev/own\n": True, "": False}[inside(space, script, name, which).stdout]


def holders(space):
    return space.pods(labelSelector=names.HOLDER)


def restarts(space):
    return [status["restartCount"] for status in space.pods()["notebook"]["status"]["containerStatuses"]]


def keep_open(space):
    inside(space, f"sleep 9999 <{CARD} >/dev/null 2>&1 &")


@pytest.fixture
def notebook(space):
    space.use_cards("8Gi")
    return space.run(pod("notebook", container(), container("second"), annotations=ATTACHABLE))[0]


def test_a_card_comes_and_goes_without_a_restart(space, notebook):
    assert space.environment("notebook")[names.VISIBLE_DEVICES] == "none"
    for which, other, options in (
        ("main", "second", ()),
        ("main", "second", ()),
        ("second", "main", ("-c", "second")),
    ):
        assert not opens(space, which)
        assert f"to container {which} as {CARD}" in gpuslice(
            space, "attach", "notebook", "--memory=1Gi", *options
        )
        assert (opens(space, which), opens(space, other)) == (True, False)
        gpuslice(space, "detach", "notebook")
        assert (opens(space, which), holders(space)) == (False, {})
    assert restarts(space) == [0, 0]


def test_attachments_add_up_under_the_target_until_the_node_is_full(space, notebook):
    gpuslice(space, "attach", "notebook", "--memory", "2Gi")
    gpuslice(space, "attach", "notebook", "--percent", "50")
    inside(space, f"use-gpu 7000 9999 0 {space.cluster.inventory().cards[0].uuid} >/dev/null 2>&1 &")
    (report,) = until(lambda: space.events(reason="OverShare"), "the watchdog")
    assert (report["involvedObject"]["name"], "was granted 6Gi" in report["message"]) == ("notebook", True)
    assert re.search(r"notebook +Running +main .* 6Gi", gpuslice(space, "pods"))
    assert all(name in gpuslice(space, "why", "notebook") for name in holders(space))
    for name in holders(space):
        assert space.wait(name)[0]["spec"]["containers"][0]["env"] == [
            {"name": names.VISIBLE_DEVICES, "value": "void"}
        ]

    refusal = gpuslice(space, "attach", "notebook", "--memory", "3Gi", check=False)
    assert "node node-1 cannot provide this share: there is not enough free memory" in refusal
    assert "on any one card (the pod needs 3Gi, " in refusal
    assert len(holders(space)) == 2
    space.delete("notebook")
    until(lambda: not (space.pods() or space.ledger()), "the shares to be free")


def test_a_share_is_not_free_while_the_card_is_open(space, notebook):
    gpuslice(space, "attach", "notebook", "--cards", "1")
    keep_open(space)
    assert re.search(r"in use by sleep \(PID \d+\)", gpuslice(space, "detach", "notebook", check=False))
    assert opens(space)

    (name,) = holders(space)
    space.delete(name)
    until(lambda: holders(space)[name]["status"]["phase"] in ("Succeeded", "Failed"), "the holder to end")
    assert not opens(space)
    space.create(pod("next", container(memory="1Gi")))
    assert "not enough free memory" in space.why_waiting("next")
    assert "sleep (PID" in until(lambda: space.events(reason="CardStillOpen"), "the Event")[0]["message"]

    gpuslice(space, "detach", "notebook", "--force")
    space.wait("next")
    assert (holders(space), restarts(space)) == ({}, [0, 0])


def test_it_expires(space, notebook):
    gpuslice(space, "attach", "notebook", "--memory=1Gi", "--for=1h")
    ((name, holder),) = holders(space).items()
    assert (holder["spec"]["activeDeadlineSeconds"], opens(space)) == (3600, True)
    space.api.patch(f"{space.path}/{name}", {"spec": {"activeDeadlineSeconds": 1}})
    until(lambda: not (holders(space) or space.ledger()), "the holder to go")
    assert not opens(space)


def test_it_outlasts_a_restart_of_the_container_and_a_killed_agent(space, notebook):
    gpuslice(space, "attach", "notebook", "--memory=1Gi")
    inside(space, "kill 1")
    until(lambda: restarts(space) == [1, 0] and inside(space, f": <{CARD}").returncode == 0, "the card again")
    (name,) = holders(space)
    space.cluster.kill("agent")
    try:
        space.delete(name, force=True)
        assert (opens(space), len(space.ledger())) == (True, 1)
    finally:
        space.cluster.start("agent")
        space.cluster.wait_ready()
    until(lambda: not holders(space), "the next agent to let it go")
    assert not opens(space)


def test_an_alias_and_plain_yaml_and_the_garbage_collector(space):
    space.use_cards(
        {"model": "NVIDIA GeForce RTX 3090", "memory": "24Gi"},
        {"model": "NVIDIA GeForce RTX 3090", "memory": "24Gi"},
    )
    space.set_policy(
        "aliases: [{resource: nvidia.com/nvidia-rtx-3090, models: [RTX 3090]}]", "test", "Settings"
    )
    example = layout.CHECKOUT / "examples" / "attach"
    space.run(yaml.safe_load((example / "notebook.yaml").read_text()))
    holder = yaml.safe_load((example / "holder.yaml").read_text())
    holder["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/nvidia-rtx-3090": 1}
    space.create(holder)
    gpuslice(space, "attach", "notebook", "--cards=1", "--model=RTX 3090")
    until(
        lambda: inside(space, ": </dev/nvidia0 </dev/nvidia1", which="jupyter").returncode == 0, "both cards"
    )

    # Once the collector has taken a pod whose owner is missing, it has judged the holders too.
    missing = {"apiVersion": "v1", "kind": "Pod", "name": "notebook", "uid": "0" * 32}
    orphan = pod("orphan", container())
    space.create(orphan | {"metadata": orphan["metadata"] | {"ownerReferences": [missing]}})
    until(lambda: "orphan" not in space.pods(), "the garbage collector")
    owner = space.pods()["notebook"]["metadata"]["uid"]
    assert [
        (attach_pod["metadata"]["ownerReferences"][0]["uid"], attach_pod["metadata"].get("deletionTimestamp"))
        for attach_pod in holders(space).values()
    ] == [(owner, None)] * 2


def test_who_and_what_is_refused(space, notebook, tmp_path):
    kubectl = space.cluster.kubectl
    space.run(pod("plain", container()))
    assert "pod plain is not attachable" in gpuslice(space, "attach", "plain", "--cards=1", check=False)

    for command in (
        "role maker --verb=get,list,create,patch,delete --resource=pods",
        f"rolebinding maker --role=maker --serviceaccount={space.name}:default",
        "role exec --verb=create --resource=pods/exec --resource-name=notebook",
    ):
        kubectl("-n", space.name, "create", *command.split())
    token = space.api.create(f"{space.root}/serviceaccounts/default/token", {"spec": {}})["status"]["token"]
    config = yaml.safe_load(space.cluster.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = token
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    user = f"--kubeconfig={tmp_path / 'kubeconfig'}"

    refusal = "only someone who may exec into pod notebook"
    assert refusal in gpuslice(space, "attach", "notebook", "--cards=1", user, check=False)
    assert holders(space) == {}
    gpuslice(space, "attach", "notebook", "--memory=1Gi")
    assert refusal in gpuslice(space, "detach", "notebook", "--force", user, check=False)
    (name,) = holders(space)
    for patch in (
        {"finalizers": None},
        {"labels": {names.HOLDER: None}},
        {"annotations": {names.ATTACH_TO: "plain"}},
    ):
        edit = ("patch", "pod", name, "--type=merge", "-p", json.dumps({"metadata": patch}))
        assert "gpuslice-holders" in kubectl(*edit, "-n", space.name, user, check=False).stderr

    kubectl(
        "-n",
        space.name,
        "create",
        "rolebinding",
        "exec",
        "--role=exec",
        f"--serviceaccount={space.name}:default",
    )
    gpuslice(space, "attach", "notebook", "--memory=1Gi", user)
    states = [
        records.decode(records.Attached, attach_pod["metadata"]["annotations"][names.ATTACHED])
        for attach_pod in holders(space).values()
    ]
    assert [state.devices for state in states] == [(CARD,)] * 2
    gpuslice(space, "detach", "notebook", user)
