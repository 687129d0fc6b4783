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
            "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
        ),
        click.option("--port", type=_PORT, default=port, show_default=True),
        click.option("--preview-url", metavar="URL", help="Such as https://*.preview.example.com."),
        click.option(
            "--drain",
            metavar="TIME",
            default=drain,
            show_default=True,
            help=f"How long {waits_for} get to finish at a shutdown.",
        ),
    )


def _client_flags(command: F) -> F:
    return with_flags(
        command,
        click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM chain."),
        click.option("--tls-key", metavar="FILE", help="Its key, if that is in a file of its own."),
        click.option(
            "--hostname",
            "hostnames",
            metavar="NAME",
            multiple=True,
            help="A name by which clients reach it.",
        ),
        click.option(
            "--origin", "origins", metavar="URL", multiple=True, help="A site that may call it."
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
            help="How long saving the rooms may take after that. With 0, they are closed.",
        ),
        click.option("--rates", metavar="FILE", help="A rate card, with which usage has costs."),
        click.option("--mcp-policy", metavar="FILE", help="The limits and doors of rooms at /mcp."),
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
    """Serve REST, RPC, MCP and the dashboard. Make a token with `sandroom token create`."""
    from sandroom.linux.libc import use_one_malloc_arena
    from sandroom.server import server

    use_one_malloc_arena()
    asyncio.run(server.serve(_options(**flags)))


@click.command()
@_listener_flags(8710, "10m", "rooms")
@click.option("--health-port", type=_PORT, default=8711, show_default=True, help="For probes.")
@_node_flags
def node(health_port: int, **flags: Any) -> int:
    """Hold rooms for a cluster's gateways."""
    from sandroom.cluster import node
    from sandroom.linux.libc import use_one_malloc_arena

    use_one_malloc_arena()
    return asyncio.run(node.serve(_options(**flags), health_port))


@click.command()
@_listener_flags(8700, "30", "calls")
@_client_flags
@click.option("--selector", metavar="LABELS", help="Those of the nodes' pods, in Kubernetes.")
@click.option("--node", "nodes", metavar="HOST:PORT", multiple=True, help="A node, outside it.")
def gateway(selector: str | None, nodes: tuple[str, ...], **flags: Any) -> None:
    """Serve what `serve` does, with rooms on a cluster's nodes."""
    from sandroom.cluster import discovery, gateway

    if bool(selector) == bool(nodes):
        raise click.UsageError("Pass either --selector or --node.")
    for address in nodes:
        if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address):
            raise click.UsageError(f"--node takes HOST:PORT, not {address!r}.")
    source = discovery.KubernetesNodes(selector) if selector else discovery.StaticNodes(nodes)
    asyncio.run(gateway.serve(_options(**flags), source))
