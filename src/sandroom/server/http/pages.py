"""The small pages that a browser gets where a program would get JSON.

Each is whole in itself, since on a preview's origin every other path belongs to the room.
"""

import base64
import hashlib
from html import escape

from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, Response
from starlette.types import Scope

from sandroom.api.errors import SandroomError

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { margin: 0; padding: 12vh 1rem 1rem; background: light-dark(#f6f5f2, #111215); }
main { max-width: 32rem; margin: auto; padding: 0.6rem 1.6rem; overflow-wrap: anywhere;
  border: 1px solid light-dark(#e3e0d9, #30323a); border-radius: 10px;
  background: light-dark(#fff, #1b1c21); color: light-dark(#1f1e1b, #e9e7e2); }
h1 { font-size: 1.25rem; line-height: 1.3; }
a { color: light-dark(#9a5409, #eeb05a); }
small { color: light-dark(#68645b, #a3a29e); }
"""
# Unlike a refresh, this keeps the URL's fragment.
_FOLLOW_LINK = "location.replace(document.links[0].href + location.hash)"


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_hash_source(_STYLE)}; script-src {_hash_source(_FOLLOW_LINK)}"
    ),
    "Referrer-Policy": "no-referrer",  # a preview's URL holds its key
    "Cache-Control": "no-store",
}


def is_navigation(scope: Scope) -> bool:
    """Whether a browser will show the reply. Over plain HTTP, only Accept may tell."""
    headers = Headers(scope=scope)
    accepted = headers.get("accept", "")
    return (
        scope["type"] == "http"
        and headers.get("sec-fetch-mode", "navigate") == "navigate"
        and "text/html" in accepted
        and "json" not in accepted
        and not headers.get("user-agent", "").startswith("Java")  # which asks for HTML by default
    )


def _page(title: str, body: str, status: int) -> Response:
    text = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{escape(title)}</title><link rel="icon" href="data:,"><style>{_STYLE}</style>'
        f"<main>{body}</main></html>"
    )
    return HTMLResponse(text.encode(errors="replace"), status, _HEADERS)


def error_page(error: SandroomError, status: int, *, links_dashboard: bool = False) -> Response:
    body = f"<h1>{escape(error.message)}</h1><p>{escape(error.hint or '')}</p>"
    if links_dashboard:
        body += '<p><a href="/">Open the dashboard</a></p>'
    body += f"<p><small>Sandroom · {status} {escape(error.code)}</small></p>"
    return _page(error.message, body, status)


def onward_page(path: str) -> Response:
    """Goes on to a path of this origin. Unlike a redirect, it makes a same-origin request."""
    link = f'<p><a href="{escape(path)}">Open the preview</a></p>'
    return _page("Preview", f"{link}<script>{_FOLLOW_LINK}</script>", 200)
