"""Where the nodes are: the pods that Kubernetes lists, or addresses that were given."""

import asyncio
import os
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2

from sandroom.api.errors import InvalidRequestError
from sandroom.api.rules import join_authority

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
Addresses = dict[str, bool]  # HOST:PORT: whether it may be given new rooms


def addresses(pods: list[dict[str, Any]]) -> Addresses:
    """Gives running pods' addresses. One that is unready or being deleted may still hold rooms."""
    found = {}
    for pod in pods:
        status = pod.get("status", {})
        if status.get("phase") != "Running" or not status.get("podIP"):
            continue
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        is_ready = conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
        for container in pod["spec"]["containers"]:
            for port in container.get("ports", ()):
                if port.get("name") == "node":
                    found[join_authority(status["podIP"], port["containerPort"])] = is_ready
    return found


def _trusting(authority: Path) -> ssl.SSLContext:
    """Checks the API server as Kubernetes's own clients do, on every version of Python.

    Many clusters have no key identifiers in their certificates, which the default context of
    Python 3.13 refuses. The authority may also be an intermediate one.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(authority)
    return context


class StaticNodes:
    """The nodes that were named with --node."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self._addresses = dict.fromkeys(nodes, True)

    async def find(self) -> Addresses:
        return self._addresses

    async def close(self) -> None:
        pass


class KubernetesNodes:
    """The pods that match a label selector, in this pod's namespace."""

    def __init__(self, selector: str) -> None:
        try:
            host, port = (os.environ[f"KUBERNETES_SERVICE_{name}"] for name in ("HOST", "PORT"))
            namespace = (ACCOUNT / "namespace").read_text().strip()
            tls = _trusting(ACCOUNT / "ca.crt")
        except (KeyError, OSError) as error:
            raise InvalidRequestError(
                f"--selector needs a pod with a service account, and {error} is missing.",
                "Outside Kubernetes, name the nodes with --node.",
            ) from None
        self._url = f"https://{join_authority(host, int(port))}/api/v1/namespaces/{namespace}/pods"
        self._query = {"labelSelector": selector, "resourceVersion": "0"}  # from the API's cache
        self._http = httpx2.AsyncClient(verify=tls, trust_env=False, timeout=10)

    async def find(self) -> Addresses:
        token = (ACCOUNT / "token").read_text().strip()  # each time, as it is rotated
        headers = {"Authorization": f"Bearer {token}"}
        reply = await self._http.get(self._url, params=self._query, headers=headers)
        listed = await asyncio.to_thread(reply.raise_for_status().json)
        return addresses(listed["items"] or [])  # Go writes an empty list as null

    async def close(self) -> None:
        await self._http.aclose()
