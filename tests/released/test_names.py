"""A program written against the release still finds each name, and can call it as it did."""

import importlib
import inspect
import pathlib
import pkgutil
import subprocess
import sys

import pytest

import gpuslice
from policies.api import policy_set
from tests import builders

HERE = pathlib.Path(__file__).parent


def rows(path):
    return [line.split() for line in path.read_text().splitlines() if line and not line.startswith("#")]


RELEASED = {module: names for module, *names in rows(HERE / "names.txt")}
REMOVED = {name for row in rows(HERE / "removed.txt") for name in row}
MOVED = dict(rows(pathlib.Path(gpuslice.__file__).with_name("moved.txt")))


def is_removed(module, name):
    return bool({module, f"{module}:{name}", f"{module}:{name.partition('.')[0]}"} & REMOVED)


def calls(arguments):
    """The ways in which a caller could have passed these arguments, as (by position, by keyword)."""
    for chosen in (arguments, [word for word in arguments if not word.endswith("=")]):
        words = [word.rstrip("=") for word in chosen]
        keywords = [word[1:] for word in words if word.startswith("*")]
        positional = [word for word in words if not word.startswith("*")]
        yield positional, keywords
        yield [word for word in positional if word == "/"], [w for w in positional if w != "/"] + keywords


def check(module, name, arguments):
    found = pkgutil.resolve_name(f"{module}:{name}")
    if arguments is None:
        return
    signature = inspect.signature(found)
    instance = ["self"] * ("self" in signature.parameters)
    if instance and "." not in name and inspect.isfunction(found):
        arguments = arguments[1:]  # A function that became a method of its first argument.
    for positional, keywords in calls(arguments):
        bound = signature.bind(*instance, *positional, **{word: word for word in keywords})
        swapped = [
            key for key, word in bound.arguments.items() if word not in (key, "/") and word in arguments
        ]
        if swapped:
            raise TypeError(f"{swapped} have changed places")


@pytest.mark.parametrize("module", sorted(set(RELEASED) - REMOVED))
def test_a_released_module_has_its_names(module):
    importlib.import_module(module)
    broken = []
    for entry in RELEASED[module]:
        name, callable_, arguments = entry.rstrip(")").partition("(")
        try:
            if not is_removed(module, name):
                check(module, name, list(filter(None, arguments.split(","))) if callable_ else None)
        except (AttributeError, TypeError) as error:
            broken.append(f"{module}:{entry}: {error}")
    assert not broken, "\n".join(broken)


def test_an_old_name_is_the_new_object_itself():
    for old, new in MOVED.items():
        if new != "-":
            importlib.import_module(old.partition(":")[0])
            assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new), old


@pytest.mark.parametrize(
    "statement",
    [
        "from cli.viewing.kubectl_completion import main",
        "from cli.viewing import cells",
        "import extender.ledgers; extender.ledgers.Ledger",
        "from agent import grants",
        "from webhook.dialects import tools",
        "from policies import loader",
        "from gpuslice.units import QuantityError",
        "from deploy.local import tools",
        "from bench import cores",
    ],
)
def test_an_old_import_works_as_a_programs_first(statement):
    subprocess.run([sys.executable, "-c", statement], check=True, cwd=HERE.parents[1])


def test_released_attributes_of_the_scheduler_show_its_state():
    from extender import lingering, scheduling

    scheduler = scheduling.Scheduler(policy_set.PolicySet)
    scheduler.put_node(builders.node("n", builders.GI))
    with scheduler.lock:
        assert list(scheduler.ledger.nodes) == list(scheduler.planner.ledger.nodes) == ["n"]
    assert "no-such-uid" not in lingering.Holders(scheduler)
