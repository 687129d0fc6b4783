"""serve: the engine behind one port."""

import asyncio
from typing import Any

import click

from sandroom.cli.mcp import spec_of
from sandroom.model.errors import InvalidRequestError
from sandroom.model.metering import RateCard
from sandroom.model.units import parse_seconds
from sandroom.sdk.policy import Policy
from sandroom.server.options import Options


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8700, show_default=True)
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM certificate chain.")
@click.option("--tls-key", metavar="FILE", help="Its key, if that is in a file of its own.")
@click.option(
    "--hostname",
    "hostnames",
    metavar="NAME",
    multiple=True,
    help="A name by which clients reach it.",
)
@click.option(
    "--origin", "origins", metavar="URL", multiple=True, help="A site whose pages may call it."
)
@click.option(
    "--preview-url",
    metavar="URL",
    help="Such as https://*.preview.example.com. By default, each preview has a port.",
)
@click.option("--rates", metavar="FILE", help="A TOML rate card, with which usage has costs.")
@click.option(
    "--drain",
    metavar="TIME",
    default="30",
    show_default=True,
    help="How long calls get to finish at a shutdown.",
)
@click.option("--mcp-policy", metavar="FILE", help="The limits and doors of rooms at /mcp.")
def serve(rates: str | None, drain: str, mcp_policy: str | None, **flags: Any) -> None:
    """Serve REST, RPC, MCP and the dashboard. Make a token with `sandroom token create`."""
    from sandroom.server import app

    if flags["tls_key"] and not flags["tls_cert"]:
        raise InvalidRequestError("--tls-key needs --tls-cert.")
    options = Options(
        mcp_room=spec_of(Policy.load(mcp_policy) if mcp_policy else Policy()),
        rates=RateCard.load(rates) if rates else None,
        drain_seconds=0 if drain == "0" else parse_seconds("--drain", drain) or 1e9,
        **flags,
    )
    asyncio.run(app.serve(options))
