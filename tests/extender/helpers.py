import textwrap

from extender.scheduler import cycle
from gpuslice.api import pod_allocations
from policies.api import policy_set
from policies.codec import loader
from tests import builders


def policies(*documents):
    """Each is the body of a policy. Its kind is PlacementPolicy unless it says otherwise."""
    texts = []
    for number, body in enumerate(map(textwrap.dedent, documents)):
        kind = "" if "kind:" in body else "kind: PlacementPolicy\n"
        name = "" if "name:" in body else f"name: policy-{number}\n"
        texts.append(f"apiVersion: gpuslice.io/v1\n{kind}{name}{body}\n")
    return policy_set.PolicySet(loader.load("---\n".join(texts), "test"))


class World:
    """Plays kube-scheduler and the API server around the real scheduling cycle."""

    def __init__(self, *nodes, policy=()):
        self.policies = policies(*([policy] if isinstance(policy, str) else policy))
        self.scheduler = cycle.Scheduler(lambda: self.policies)
        self.names = [node.metadata.name for node in nodes]
        self.now = 0.0
        for node in nodes:
            self.scheduler.put_node(node)

    def filter(self, pod, nodes=None):
        return self.scheduler.filter(pod, nodes or self.names, self.now)

    def bind(self, pod, node):
        _, choice = self.scheduler.begin_bind(pod.metadata.uid, node, self.now)
        self.scheduler.end_bind(pod.metadata.uid, rejected=False)
        self.scheduler.put_pod(builders.bound(pod, node, choice.placement))
        return choice

    def place(self, pod, nodes=None):
        verdict = self.filter(pod, nodes)
        assert verdict.nodes, verdict.refused
        return self.bind(pod, verdict.nodes[0])

    def cards_for(self, pod, nodes=None):
        """Places the pod, and gives the UUIDs of all its shares."""
        return [
            share.uuid for shares in self.place(pod, nodes).placement.containers.values() for share in shares
        ]

    def refusal(self, pod):
        verdict = self.filter(pod)
        assert not verdict.nodes
        return "; ".join(sorted(set(verdict.refused.values())))

    def used(self):
        nodes = self.scheduler.snapshot().ledger.fleet().nodes
        return {
            state.card.uuid: state.used
            for node in nodes
            for state in node.cards
            if state.used != pod_allocations.CardAmount()
        }

    def woken(self):
        return [pod.metadata.name for pod in self.scheduler.pods_to_wake(self.now)]
