"""The assignment search against brute force, which shares no code with it."""

import collections
import itertools
import random

import pytest

from tests.builders import ask, card, node, pod
from tests.extender.helpers import World


def memory_on(wanted, size):
    return wanted.memory_mib or size * wanted.memory_percent // 100


def is_valid(assignment, roles, arrangement, cards, free):
    """`assignment` maps each container to its (ask, UUID) pairs."""
    used = {name: [uuid for _, uuid in pairs] for name, pairs in assignment.items()}
    if any(len(set(uuids)) < len(uuids) for uuids in used.values()):
        return False
    if arrangement == "together" and len(set().union(*used.values())) > max(map(len, used.values())):
        return False
    order = list(assignment)
    moments = [[name for name in order if roles.get(name) != "init"]]
    for index, name in enumerate(order):
        if roles.get(name) == "init":
            moments.append([name, *(other for other in order[:index] if roles.get(other) == "sidecar")])
    for running in moments:
        pairs = [pair for name in running for pair in assignment[name]]
        if arrangement == "apart" and len({uuid for _, uuid in pairs}) < len(pairs):
            return False
        memory, core = collections.Counter(), collections.Counter()
        for wanted, uuid in pairs:
            if wanted.select.models and cards[uuid].model not in wanted.select.models:
                return False
            memory[uuid] += memory_on(wanted, cards[uuid].memory_mib)
            core[uuid] += wanted.core
        if any(memory[uuid] > free[uuid][0] or core[uuid] > free[uuid][1] for uuid in memory):
            return False
    return True


def every_assignment(containers, uuids):
    choices = [itertools.permutations(uuids, len(asks)) for asks in containers.values()]
    for picked in itertools.product(*choices):
        yield {
            name: list(zip(asks, chosen, strict=True))
            for (name, asks), chosen in zip(containers.items(), picked, strict=True)
        }


def random_ask(rng):
    memory = {"mib": rng.randint(1, 7) * 100} if rng.random() < 0.7 else {"percent": rng.choice([25, 50, 60])}
    select = {"models": (rng.choice("XY"),)} if rng.random() < 0.1 else {}
    return ask(**memory, core=rng.choice([0, 0, 20, 40, 50, 60]), **select)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 8))])
def test_a_pod_is_placed_exactly_when_brute_force_finds_a_way(seed):
    rng = random.Random(seed)
    outcomes = collections.Counter()
    for _ in range(200):
        sizes = [rng.choice([800, 1000, 1000, 1600]) for _ in range(rng.randint(2, 4))]
        cards = {f"c{n}": card(f"c{n}", size, rng.choice("XXY")) for n, size in enumerate(sizes)}
        world = World(node("n", *cards.values()))
        free = {}
        for uuid, on_card in cards.items():
            mib, core = rng.choice([(0, 0), (0, 0), (200, 0), (300, 30), (500, 50)])
            if mib:
                world.place(pod(ask(mib, core=core, uuids=(uuid,))))
            free[uuid] = (on_card.memory_mib - mib, 100 - core)
        count = rng.randint(2, 7 - len(cards))
        containers = {
            f"k{n}": [random_ask(rng) for _ in range(rng.choice([1, 1, 1, 2]))] for n in range(count)
        }
        roles = {f"k{n}": rng.choice(["init", "sidecar"]) for n in range(rng.choice([0, 0, 1, count - 1]))}
        arrangement = rng.choice(["any", "any", "any", "together", "apart"])
        strategy = rng.choice([None, "binpack", "spread"])
        asked = pod(containers=containers, roles=roles, arrangement=arrangement, strategy=strategy)

        possible = any(
            is_valid(assignment, roles, arrangement, cards, free)
            for assignment in every_assignment(containers, list(cards))
        )
        assert bool(world.filter(asked).nodes) == possible, (cards, free, containers, roles, arrangement)
        outcomes[possible] += 1
        if possible:
            shares = world.bind(asked, "n").placement.containers
            chosen = {
                name: [(wanted, share.uuid) for wanted, share in zip(asks, shares[name], strict=True)]
                for name, asks in containers.items()
            }
            assert is_valid(chosen, roles, arrangement, cards, free)
    assert min(outcomes[True], outcomes[False]) > 40


@pytest.mark.parametrize("seed", range(10))
def test_sixteen_containers_that_only_just_fit_eight_cards_are_placed(seed):
    rng = random.Random(seed)
    pairs = [[rng.randint(4096, 13_312) for _ in range(2)] for _ in range(8)]
    world = World(node("n", *(sum(pair) + 256 for pair in pairs)))
    sizes = rng.sample([size for pair in pairs for size in pair], 16)
    assert len(world.cards_for(pod(containers={f"c{n}": [ask(size)] for n, size in enumerate(sizes)}))) == 16
