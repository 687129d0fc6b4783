"""The `serve` command, and `node` and `gateway`, which split its work over many machines."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import click

from sandroom.api.errors import InvalidRequestError
from sandroom.api.metering import RateCard
from sandroom.api.units import parse_seconds
from sandroom.cli.commands.mcp import spec_of
from sandroom.cli.flags import F, with_flags
from sandroom.sdk.policy import Policy
from sandroom.server.options import Options

_PORT = click.IntRange(0, 65535)


def _listener_flags(port: int, drain: str, waits_for: str) -> Callable[[F], F]:
    return lambda command: with_flags(
        command,
        click.option(
            "--host", default="127.0.0.1", show_default=True, help="Listen on this address."
        ),
        click.option(
            "--port", type=_PORT, default=port, show_default=True, help="Listen on this port."
        ),
        click.option(
            "--preview-url",
            metavar="URL",
            help="Serve rooms' exposed ports under this wildcard URL, such as "
            "https://*.preview.example.com.",
        ),
        click.option(
            "--drain",
            metavar="TIME",
            default=drain,
            show_default=True,
            help=f"At a shutdown, give {waits_for} this long to finish.",
        ),
    )


def _client_flags(command: F) -> F:
    return with_flags(
        command,
        click.option(
            "--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM certificate chain."
        ),
        click.option(
            "--tls-key",
            metavar="FILE",
            help="Read the certificate's private key from this file, if it is a separate one.",
        ),
        click.option(
            "--hostname",
            "hostnames",
            metavar="NAME",
            multiple=True,
            help="Accept requests for this host name, beside addresses and localhost.",
        ),
        click.option(
            "--origin",
            "origins",
            metavar="URL",
            multiple=True,
            help="Let the pages of this site call the server from a browser.",
        ),
    )


def _node_flags(command: F) -> F:
    return with_flags(
        command,
        click.option(
            "--save",
            metavar="TIME",
            default="45",
            show_default=True,
            help="After draining, take up to this long to save the rooms for the next start. "
            "With 0, they are closed instead, except for kept ones.",
        ),
        click.option(
            "--rates",
            metavar="FILE",
            help="Add costs to usage, with the prices in this TOML rate card.",
        ),
        click.option(
            "--mcp-policy",
            metavar="FILE",
            help="Give the rooms of the /mcp endpoint the limits and doors in this policy file.",
        ),
    )


def _seconds(flag: str, text: str) -> float:
    return 0 if text == "0" else parse_seconds(flag, text) or 1e9


def _options(
    drain: str,
    save: str = "0",
    rates: str | None = None,
    mcp_policy: str | None = None,
    **flags: Any,
) -> Options:
    if flags.get("tls_key") and not flags["tls_cert"]:
        raise InvalidRequestError("--tls-key needs --tls-cert.")
    return Options(
        mcp_room=spec_of(Policy.load(mcp_policy) if mcp_policy else Policy()),
        rates=RateCard.load(rates) if rates else None,
        drain_seconds=_seconds("--drain", drain),
        save_seconds=_seconds("--save", save),
        **flags,
    )


@click.command()
@_listener_flags(8700, "30", "calls")
@_client_flags
@_node_flags
def serve(**flags: Any) -> None:
    """Serve rooms to clients over HTTP.

    The server has REST, RPC and MCP endpoints, and a dashboard. Each client needs a token, which
    `sandroom token create` makes.
    """
    from sandroom.linux.libc import use_one_malloc_arena
    from sandroom.server import server

    use_one_malloc_arena()
    asyncio.run(server.serve(_options(**flags)))


@click.command()
@_listener_flags(8710, "10m", "rooms")
@click.option(
    "--health-port",
    type=_PORT,
    default=8711,
    show_default=True,
    help="Answer health probes on this port.",
)
@_node_flags
def node(health_port: int, **flags: Any) -> int:
    """Run a cluster's node, which holds rooms.

    Clients reach its rooms through `sandroom gateway`.
    """
    from sandroom.cluster import node
    from sandroom.linux.libc import use_one_malloc_arena

    use_one_malloc_arena()
    return asyncio.run(node.serve(_options(**flags), health_port))


@click.command()
@_listener_flags(8700, "30", "calls")
@_client_flags
@click.option(
    "--selector",
    metavar="LABELS",
    help="In Kubernetes, find the nodes as the pods that have these labels.",
)
@click.option(
    "--node",
    "nodes",
    metavar="HOST:PORT",
    multiple=True,
    help="Outside Kubernetes, use the node at this address.",
)
def gateway(selector: str | None, nodes: tuple[str, ...], **flags: Any) -> None:
    """Run a cluster's gateway, which clients call.

    It serves what `sandroom serve` does, but the rooms are on the cluster's nodes. Pass either
    --selector or --node.
    """
    from sandroom.cluster import discovery, gateway

    if bool(selector) == bool(nodes):
        raise click.UsageError("Pass either --selector or --node.")
    for address in nodes:
        if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address):
            raise click.UsageError(f"--node takes HOST:PORT, not {address!r}.")
    source = discovery.KubernetesNodes(selector) if selector else discovery.StaticNodes(nodes)
    asyncio.run(gateway.serve(_options(**flags), source))
