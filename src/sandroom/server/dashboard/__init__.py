"""The dashboard's files. They hold no data: the page signs in with a token, like any client."""

from starlette.routing import BaseRoute


def routes() -> list[BaseRoute]:
    return []
