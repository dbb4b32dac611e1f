"""The users' page of messages quotes what gpuslice really says."""

import ast
import re

from gpuslice import reasons
from tests.docs import pages

PACKAGES = ("agent", "cli", "extender", "gpuslice", "policies", "webhook")
PAGE = (pages.DOCS / "users" / "messages.md").read_text()
ROWS = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]


def texts_of_the_product():
    """The string literals of the source, and the chart's templates, which hold the admission policies."""
    for package in PACKAGES:
        for path in (pages.ROOT / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            literals = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
            yield from (str(node.value) for node in literals)
    for path in (pages.ROOT / "deploy" / "chart" / "templates").iterdir():
        yield path.read_text()


def test_every_quoted_message_is_in_the_product():
    texts = "\n".join(texts_of_the_product())
    quoted = [message for row in ROWS for message in re.findall(r"`([^`]+)`", row[0])]
    assert quoted
    assert [message for message in quoted if any(part not in texts for part in message.split("…"))] == []


def test_every_reason_for_waiting_is_explained_with_its_code():
    explained = {(row[0].strip("`"), row[-1].strip("`")) for row in ROWS}
    assert {(reason.value, reason.code) for reason in reasons.Reason} - explained == set()
