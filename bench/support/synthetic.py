"""Made-up clusters and pods. Each seed has its own mix of nodes and of pod shapes."""

import numpy as np

from cli.simulation import workloads

_GIB = 1024
_MACHINES = ((32, 128, 2, "T4"), (48, 256, 4, "A10"), (96, 512, 8, "A100"), (128, 768, 8, "A100"))
_SHARES = (100, 200, 250, 300, 400, 500, 600, 700, 800)
_CARDS = (0, 1, 1, 2, 4, 8)  # the first 1 is a part of a card, and the rest are whole cards
_CHANCES = (0.10, 0.55, 0.27, 0.05, 0.02, 0.01)
_SHAPES = 60


def workload(nodes: int, seed: int, *, independent: bool = False) -> workloads.Workload:
    """With `independent`, a share's memory says nothing about its compute."""
    random = np.random.default_rng([seed, nodes])
    machines = [
        workloads.Machine(f"node-{number}", cpus * 1000, gib * _GIB, cards, model)
        for number, kind in enumerate(random.integers(len(_MACHINES), size=nodes))
        for cpus, gib, cards, model in [_MACHINES[kind]]
    ]
    shapes = [_shape(random, independent=independent) for _ in range(_SHAPES)]
    return workloads.Workload(machines, [shape for shape in shapes for _ in range(random.integers(1, 20))])


def _shape(random: np.random.Generator, *, independent: bool) -> workloads.Shape:
    kind = random.choice(len(_CARDS), p=_CHANCES)
    cards = _CARDS[kind]
    memory, core = random.choice(_SHARES, 2).tolist() if kind == 1 else [workloads.CARD * bool(cards)] * 2
    core = core if independent else memory
    scale = cards * (memory + core) / 2 / workloads.CARD or 0.5
    cpus, gib = scale * random.uniform(3, 15), scale * random.uniform(12, 70)
    return workloads.Shape(round(cpus * 10) * 100, round(gib) * _GIB, cards, memory, core)
