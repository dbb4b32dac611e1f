"""A small API server on the loopback address, for the real `kube.Client` to talk to.

It stores objects of any kind, serves get, list, watch, create, merge patch, delete, binding and eviction,
records each request, and fails on demand. It has no admission, validation or controllers: tests/cluster has
those. Every server is closed when its test ends.
"""

import contextlib
import dataclasses
import fnmatch
import functools
import http.server
import json
import math
import pathlib
import queue
import re
import socket
import socketserver
import tempfile
import threading
import typing
import urllib.parse

import msgspec

from gpuslice.k8s import in_cluster, kube

CUT = "cut"  # the connection is closed without an answer
HANG = "hang"  # no answer comes until `recover`
BOOKMARK = "bookmark"

_PATIENCE_SECONDS = 300  # only to end a test that hangs
_ROUTE = re.compile(
    r"(/api/v1|/apis/[^/]+/[^/]+)(?:/namespaces/([^/]+)(?=/))?(/[^/]+)(?:/([^/]+))?(?:/(\w+))?"
)
_open = []


class Request(typing.NamedTuple):
    verb: str  # as in RBAC: get, list, watch, create, patch or delete
    path: str
    query: dict
    body: object


class Refusal(Exception):
    """Takes an HTTP status, CUT or HANG, and a message. A hook may raise it."""


@dataclasses.dataclass
class _Fault:
    how: object
    message: str
    verb: str
    path: str
    times: float
    lands: bool


class Server:
    """Tests read and write with `put`, `patch`, `remove`, `get` and `items`, which are not recorded."""

    def __init__(self):
        self.requests = []
        self.before = self.after = lambda request: None  # hooks, which run on the server's threads
        self.watching = True  # while it is off, no watch ever hears of a change
        self.page_size = math.inf
        self.version = 1
        self._objects, self._history, self._watches, self._faults = {}, [], {}, []
        self._connections, self._errors = [], []
        self._changed = threading.Condition()
        self._http = socketserver.ThreadingTCPServer(("127.0.0.1", 0), functools.partial(_Handler, self))
        self._http.daemon_threads = True
        self._http.socket.listen(128)
        self.url = f"http://127.0.0.1:{self._http.server_address[1]}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        _open.append(self)

    @functools.cached_property
    def client(self):
        """As a pod has it. The official client would take seconds to import."""
        with tempfile.TemporaryDirectory() as directory:
            pathlib.Path(directory, "token").write_text("test")
            return kube.Client(in_cluster.Account(self.url, pathlib.Path(directory), lambda: 0))

    def put(self, collection, *items):
        """Adds or replaces each. The namespace is the path's, or else the item's."""
        for item in map(_copy, items):
            resource, namespace, _ = _key(collection)
            metadata = item["metadata"]
            if namespace:
                metadata["namespace"] = namespace
            metadata.setdefault("uid", f"stored-{self.version}")
            self._store((resource, metadata.get("namespace", ""), metadata["name"]), item)

    def get(self, path):
        if (found := self._objects.get(_key(path))) is None:
            raise Refusal(404, f"{path} not found")
        return _copy(found)

    def items(self, collection, query=None):
        with self._changed:
            stored = sorted(self._objects.items())
        return [_copy(item) for key, item in stored if _selected(collection, query or {}, key, item)]

    def patch(self, path, patch):
        with self._changed:
            item = _merged(self._checked(path, patch.get("metadata", {})), _copy(patch))
            metadata = item["metadata"]
            gone = metadata.get("deletionTimestamp") and not metadata.get("finalizers")
            self._store(_key(path), None if gone else item)
            return item

    def remove(self, path):
        """At once, whatever its finalizers."""
        self.get(path)
        self._store(_key(path), None)

    def sent(self, verb="*", path="*"):
        """The requests so far, also those that failed. Both arguments are shell patterns."""
        return [request for request in self.requests if _matches(request, verb, path)]

    def fail(self, how, verb="*", path="*", *, message="it failed", times=math.inf, lands=False):
        """`how` is an HTTP status, CUT or HANG. With `lands`, the request takes effect all the same."""
        self._faults.append(_Fault(how, message, verb, path, times, lands))

    def recover(self):
        with self._changed:
            self._faults.clear()
            self._changed.notify_all()

    def tell_watches(self, what, path="*"):
        """Waits for a watch. `what` is BOOKMARK, or ends it: CUT, or the status of an ERROR event."""
        with self._changed:
            found = self._changed.wait_for(
                lambda: [events for events, request in self._watches.items() if _matches(request, "*", path)],
                _PATIENCE_SECONDS,
            )
            assert found, f"nothing watches {path}"
            for events in found:
                if what == BOOKMARK:
                    metadata = {"resourceVersion": str(self.version)}
                    events.put({"type": "BOOKMARK", "object": {"metadata": metadata}})
                    continue
                events.put(CUT if what == CUT else {"type": "ERROR", "object": _status(what, "it failed")})
                events.put(None)
                del self._watches[events]

    def close(self):
        self.recover()
        with self._changed:
            for events in self._watches:
                events.put(None)
        self._http.socket.shutdown(socket.SHUT_RDWR)  # wakes the loop, which would otherwise finish its poll
        self._http.shutdown()
        self._http.server_close()
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)

    def _store(self, key, item):
        with self._changed:
            self.version += 1
            change = (self.version, key, self._objects.pop(key, None), item)
            if item:
                item["metadata"]["resourceVersion"] = str(self.version)
                self._objects[key] = item
            if self.watching:
                self._history.append(change)
                for events, request in self._watches.items():
                    _announce(events, request, *change)

    def _checked(self, path, preconditions):
        item = self.get(path)
        for field in ("uid", "resourceVersion"):
            if preconditions.get(field) not in (None, "", item["metadata"][field]):
                raise Refusal(409, f"the {field} of {path} is not {preconditions[field]}")
        return item

    def _answer(self, request):
        self.requests.append(request)
        self.before(request)
        with self._changed:
            due = (
                fault for fault in self._faults if fault.times and _matches(request, fault.verb, fault.path)
            )
            if fault := next(due, None):
                fault.times -= 1
                if fault.lands:
                    self._serve(request)
                if fault.how == HANG:
                    self._changed.wait_for(lambda: fault not in self._faults)
                raise Refusal(fault.how, fault.message)
            answer = self._serve(request)
        self.after(request)
        return answer

    def _serve(self, request):
        verb, path, query, body = request
        if verb == "get":
            return self.get(path)
        if verb == "list":
            items, start = self.items(path, query), int(query.get("continue", 0))
            end = start + min(int(query["limit"]), self.page_size) if "limit" in query else len(items)
            metadata = {"resourceVersion": str(self.version), "continue": str(end) * (end < len(items))}
            return {"metadata": metadata, "items": items[start:end]}
        if verb == "watch":
            events = queue.SimpleQueue()
            for change in self._history:
                if change[0] > int(query["resourceVersion"]):
                    _announce(events, request, *change)
            self._watches[events] = request
            self._changed.notify_all()
            return events
        if verb == "patch":
            return self.patch(path, body)
        if verb == "delete" and not _key(path)[2]:
            chosen = [item["metadata"]["name"] for item in self.items(path, query)]
            return {"items": [self._delete(f"{path}/{name}", {}) for name in chosen]}
        if verb == "delete":
            return self._delete(path, body or {})
        return self._create(path, body)

    def _create(self, path, body):
        if path.endswith("/eviction"):
            return self._delete(path, body["deleteOptions"])
        if path.endswith("/binding"):
            if self._checked(path, body["metadata"]).get("spec", {}).get("nodeName"):
                raise Refusal(409, f"{path} is already assigned to a node")
            metadata = {"annotations": body["metadata"].get("annotations", {})}
            return self.patch(path, {"metadata": metadata, "spec": {"nodeName": body["target"]["name"]}})
        assert not _key(path)[2], f"{path} is not served"
        metadata = body["metadata"]
        name = metadata.get("name") or f"{metadata['generateName']}{self.version:06}"
        if _key(f"{path}/{name}") in self._objects:
            raise Refusal(409, f"{path}/{name} already exists")
        self.put(path, body | {"metadata": metadata | {"name": name}})
        return self.get(f"{path}/{name}")

    def _delete(self, path, options):
        item = self._checked(path, options.get("preconditions", {}))
        if options.get("dryRun"):
            return item
        return self.patch(path, {"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}})


def close_all():
    """Fails the test if a hook or a server did, which the product may have taken for an outage."""
    errors = []
    while _open:
        server = _open.pop()
        server.close()
        errors += server._errors
    if errors:
        raise errors[0]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, api, connection, *rest):
        self._api = api
        api._connections.append(connection)
        with contextlib.suppress(ConnectionError):  # the client may leave at any time
            super().__init__(connection, *rest)

    def _handle(self):
        _, _, path, query, _ = urllib.parse.urlsplit(self.path)  # a call to a proxy has a whole URL
        query = dict(urllib.parse.parse_qsl(query))
        length = int(self.headers.get("Content-Length", 0))
        if len(content := self.rfile.read(length)) < length:
            raise ConnectionError("the server was closed between a request's head and its body")
        body = json.loads(content or "null")
        try:
            reading = "watch" if "watch" in query else "get" if _key(path)[2] else "list"
            verb = {"GET": reading, "POST": "create"}.get(self.command, self.command.lower())
            status = 201 if verb == "create" else 200
            answer = self._api._answer(Request(verb, path, query, body))
        except Refusal as refusal:
            status, answer = refusal.args[0], _status(*refusal.args)
        except BaseException as error:  # pytest's own failures are no Exceptions
            self._api._errors.append(error)
            status, answer = 500, _status(500, repr(error))
        self.close_connection = True  # unless the answer is whole
        if status in (CUT, HANG):
            return
        self.send_response_only(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for message in iter(answer.get, None) if isinstance(answer, queue.SimpleQueue) else [answer]:
            if message == CUT:
                return
            line = json.dumps(message).encode() + b"\n"
            self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))
        self.wfile.write(b"0\r\n\r\n")
        self.close_connection = False

    do_GET = do_POST = do_PATCH = do_DELETE = _handle  # noqa: N815


def _key(path):
    """The resource, the namespace and the name."""
    group, namespace, resource, name, _ = _ROUTE.fullmatch(path).groups("")
    return group + resource, namespace, name


def _copy(item):
    return json.loads(msgspec.json.encode(item))


def _status(code, message):
    return {"kind": "Status", "status": "Failure", "code": code, "message": message}


def _matches(request, verb, path):
    return fnmatch.fnmatchcase(request.verb, verb) and fnmatch.fnmatchcase(request.path, path)


def _merged(base, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    base = base if isinstance(base, dict) else {}
    merged = base | {key: _merged(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _selected(collection, query, key, item):
    resource, namespace, _ = _key(collection)
    if not item or resource != key[0] or namespace not in ("", key[1]):
        return False

    def field(name):
        return functools.reduce(lambda within, part: (within or {}).get(part), name.split("."), item) or ""

    labels = item["metadata"].get("labels", {})
    for selector, look_up in (("labelSelector", labels.get), ("fieldSelector", field)):
        for term in filter(None, query.get(selector, "").split(",")):
            absent, name, operator, value = re.fullmatch(r"(!?)([\w./-]+)(!=|==?|)(\S*)", term).groups()
            holds = look_up(name) == value if operator else look_up(name) is not None
            if holds == bool(absent or operator == "!="):
                return False
    return True


def _announce(events, request, version, key, old, new):
    """An object that starts or ceases to match the selectors is added or deleted."""
    was, now = (_selected(request.path, request.query, key, item) for item in (old, new))
    if now:
        events.put({"type": "MODIFIED" if was else "ADDED", "object": new})
    elif was:
        last = _merged(old, {"metadata": {"resourceVersion": str(version)}})
        events.put({"type": "DELETED", "object": last})
