"""The policies in force, and which of them applies."""

from collections.abc import Iterable, Mapping

from policies import schema

NO_POLICY = schema.PlacementPolicy(name="")


class PolicySet:
    """Immutable: an edit makes a new set, so one decision never sees half of it."""

    def __init__(self, policies: Iterable[schema.Policy] = ()) -> None:
        self.placements = sorted(policies, key=lambda policy: (-policy.priority, policy.name))

    def placement_for(self, namespace: str, pod_labels: Mapping[str, str]) -> schema.PlacementPolicy:
        for policy in self.placements:
            match = policy.match
            if (not match.namespaces or namespace in match.namespaces) and _has(pod_labels, match.pod_labels):
                return policy
        return NO_POLICY


def _has(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())
