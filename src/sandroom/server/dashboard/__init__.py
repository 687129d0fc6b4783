"""The dashboard's files. They hold no data: the page signs in with a token, like any client."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Route

from sandroom.api.errors import NotFoundError

_OWN = Path(__file__).with_name("static")
_BUILT = Path(__file__).parents[2] / "_guest/dashboard"  # the RPC client and xterm.js
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no text can become markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Frame-Options": "DENY",
}


async def _page(request: Request) -> Response:
    return FileResponse(_OWN / "index.html", headers=_HEADERS, media_type="text/html")


async def _asset(assets: dict[str, Path], request: Request) -> Response:
    if not (path := assets.get(name := request.path_params["name"])):
        raise NotFoundError(f"The dashboard has no file {name!r:.120}.", "The dashboard is at /.")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])


def routes() -> list[BaseRoute]:
    assets = {
        path.relative_to(folder).as_posix(): path
        for folder in (_OWN, _BUILT)
        for path in folder.rglob("*")
        if path.suffix in _TYPES
    }
    return [Route("/", _page), Route("/dashboard/{name:path}", partial(_asset, assets))]
