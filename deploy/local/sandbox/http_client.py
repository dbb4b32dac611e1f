"""Asks a server of the local cluster over plain HTTP."""

import http.client

from deploy.local import messages


def get(port: int, path: str, seconds: float, *, server: str, asked: str) -> str:
    """`server` and `asked` name the two in an error."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        raise messages.ClusterError(f"{server} did not answer {asked}: {error}") from error
    finally:
        connection.close()
    if response.status != http.client.OK:
        raise messages.ClusterError(f"{server} answered {asked} with {response.status}: {body.strip()}")
    return body
