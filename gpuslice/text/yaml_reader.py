"""Reads users' YAML and JSON files, in any common encoding, with a limit on size and with line numbers."""

import json
import logging
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpuslice import errors

MAX_BYTES = 4 * 2**20
MAX_VALUES = 200_000  # after aliases are expanded, which is what stops an alias bomb
MAX_DEPTH = 100

_ENCODINGS = ["utf-8", "cp1252", "mac-roman"]
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


class DocumentError(errors.UserError, ValueError):
    """A fault in a user's file. Its text names the file, the line and the fix."""

    def __init__(self, source: str, line: int | None, problem: str) -> None:
        super().__init__(f"{source}, line {line}: {problem}" if line else f"{source}: {problem}")


class _Constructor(yaml.SafeLoader):
    """Keeps dates and `=` as text, as Kubernetes does."""


for _tag in ("timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)

_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # It warns of an empty file.


def read_file(path: pathlib.Path, fix: str, most_bytes: int = MAX_BYTES) -> bytes:
    """Reads only enough to tell that a file is too large."""
    try:
        with path.open("rb") as file:
            return file.read(most_bytes + 1)
    except OSError as error:
        raise DocumentError(str(path), None, f"cannot read it: {error.strerror}; {fix}") from error


def to_text(content: bytes | str) -> str:
    """Text with Unix line ends. Bytes are read by their byte-order mark, or else as the first that fits."""
    if isinstance(content, bytes):
        import bs4  # It is slow to load, and most commands read no file.

        content = bs4.UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""
    # Files joined with `cat` carry a byte-order mark at the start of each part.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", content))


def line_of(part: yaml.Node | yaml.Event) -> int:
    return int(part.start_mark.line) + 1 if part.start_mark else 0


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == _NULL)


def compose(content: bytes | str, source: str) -> list[yaml.Node]:
    """The documents as YAML nodes, which know their lines. Empty documents are left out."""
    if len(content) > MAX_BYTES:
        raise DocumentError(source, None, f"it is larger than the limit of {MAX_BYTES >> 20} MiB; split it")
    text = _join_surrogates(_as_typed(to_text(content)))
    try:
        _check_size(text, source)
        roots = [root for root in yaml.compose_all(text, _Loader) if not is_null(root)]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from error
    except (yaml.YAMLError, UnicodeError) as error:
        problem = "it holds control characters or binary data; save it as UTF-8 text"
        raise DocumentError(source, None, problem) from error
    for root in roots:
        _check_keys(root, source)
    return roots


def construct(node: yaml.Node, source: str) -> Any:
    """The plain value of a node from `compose`."""
    try:
        return _Constructor("").construct_document(node)
    except (yaml.YAMLError, ValueError, KeyError, IndexError) as error:
        mark = getattr(error, "problem_mark", None) or node.start_mark
        problem = f"{getattr(error, 'problem', error)}; put the value in quotes"
        raise DocumentError(source, mark.line + 1, problem) from error


def load(content: bytes | str, source: str) -> list[Any]:
    return [construct(root, source) for root in compose(content, source)]


def _as_typed(text: str) -> str:
    """Undoes what pasting from a web page or a chat adds: no-break spaces and a code fence."""
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda blank: " " * len(blank[0]), text)
    return re.sub(r"(?m)^```\w* *$", "", text) if text.lstrip().startswith("```") else text


def _join_surrogates(text: str) -> str:
    """JSON escapes a character beyond U+FFFF as a pair, which YAML does not allow."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    pair = r"(?i)\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
    return re.sub(pair, lambda found: json.loads(f'"{found[1].lower()}"') if found[1] else found[0], text)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> DocumentError:
    line = error.problem_mark.line if error.problem_mark else 0
    tabbed = re.match(r" *\t", "".join(text.splitlines()[line : line + 1]))
    fix = "indent with spaces, not tabs" if tabbed else "check the indentation, quotes and brackets there"
    return DocumentError(source, line + 1, f"not valid YAML: {error.problem}; {fix}")


def _check_size(text: str, source: str) -> None:
    """Counts on the stream of events, so that nothing is built or expanded before it is known to be small."""
    count = 0
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            contains_itself = any(anchor == event.anchor for anchor, _ in unclosed)
            count += MAX_VALUES + 1 if contains_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 256
            count += sizes[event.anchor]
        if count > MAX_VALUES:
            problem = (
                f"with aliases expanded it has over {MAX_VALUES:,} values; use fewer aliases or split it"
            )
            raise DocumentError(source, line_of(event), problem)
        if len(unclosed) > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} levels deep; flatten it"
            raise DocumentError(source, line_of(event), problem)


def _mappings(root: yaml.Node) -> Iterator[yaml.MappingNode]:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
        elif isinstance(node, yaml.MappingNode):
            yield node
            pending.extend(value for _, value in node.value)


def _check_keys(root: yaml.Node, source: str) -> None:
    """PyYAML would keep the last of two equal keys and lose the first without a word."""
    for mapping in _mappings(root):
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                raise DocumentError(source, line_of(key), "a key must be plain text; is a template unfilled?")
            if key.value in lines and key.tag != _MERGE:
                problem = f"duplicate key {key.value!r}, first on line {lines[key.value]}; keep one"
                raise DocumentError(source, line_of(key), problem)
            lines[key.value] = line_of(key)
