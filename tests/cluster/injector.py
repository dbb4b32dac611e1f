"""A second webhook that adds containers to pods, as a service mesh does."""

import base64
import contextlib
import http.server
import json
import ssl
import threading

from certs import authority

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
NAME = "zz-injector"  # webhooks run in the order of their names


@contextlib.contextmanager
def injecting(api, directory, containers):
    """The API server must share this process's loopback."""
    patch = [{"op": "add", "path": "/spec/containers/-", "value": container} for container in containers]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            encoded = base64.b64encode(json.dumps(patch).encode()).decode()
            verdict = {
                "uid": review.pop("request")["uid"],
                "allowed": True,
                "patchType": "JSONPatch",
                "patch": encoded,
            }
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review | {"response": verdict}).encode())

    issuer = authority.create_authority("injector")
    leaf = authority.issue(issuer, ["127.0.0.1"])
    (directory / "pair.pem").write_bytes(leaf.certificate + leaf.key)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(directory / "pair.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        target = {
            "url": f"https://127.0.0.1:{server.server_port}/",
            "caBundle": base64.b64encode(issuer.certificate).decode(),
        }
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        hook = {"name": "inject.example.com", "clientConfig": target, "rules": [rule], "sideEffects": "None"}
        api.create(
            CONFIGURATIONS,
            {"metadata": {"name": NAME}, "webhooks": [hook | {"admissionReviewVersions": ["v1"]}]},
        )
        try:
            yield
        finally:
            api.delete(f"{CONFIGURATIONS}/{NAME}")
            server.shutdown()
