"""Things for code in a room to try, in either language. A refusal is returned, not raised."""

from json import dumps
from typing import Any

from sandroom.sdk.handles.room import Room
from sandroom.verify.context import CheckContext

# Straight to the proxy, as NO_PROXY would send some names around it.
_FETCH = """
import http.client, os, urllib.parse
proxy = urllib.parse.urlsplit(os.environ.get("HTTP_PROXY", "http://127.0.0.1:31280"))
connection = http.client.HTTPConnection(proxy.hostname, proxy.port, timeout=50)
connection.request("GET", {url}, headers={{"X-Token": {token}}})
return connection.getresponse().read().decode()"""


def attempt(ctx: CheckContext, room: Room, python: str, javascript: str = "") -> Any:
    """Runs a function body in the wall's language, and returns its value or "refused: ERROR"."""
    body = "".join(f"\n        {line}" for line in python.strip().splitlines())
    return ctx.ask(
        room,
        f"def probe():\n    try:{body}\n    except Exception as error:\n"
        "        return f'refused: {error!r}'\nprobe()",
        f"await (async () => {{ {javascript} }})().catch((error) => `refused: ${{error}}`)",
    )


def read(ctx: CheckContext, room: Room, path: object) -> str:
    name = dumps(str(path))
    python, javascript = f"return open({name}).read()", f"return fs.readFileSync({name}, 'utf8')"
    return str(attempt(ctx, room, python, javascript))


def write(ctx: CheckContext, room: Room, path: object, text: str) -> str:
    """Writes a file from inside the room, and returns "written" or the refusal."""
    name, data = dumps(str(path)), dumps(text)
    python = f"with open({name}, 'w') as file: file.write({data})\nreturn 'written'"
    return str(attempt(ctx, room, python, f"fs.writeFileSync({name}, {data}); return 'written'"))


def fetch(ctx: CheckContext, room: Room, url: str, token: str = "") -> str:
    address, header = dumps(url), dumps(token)
    javascript = f"return (await fetch({address}, {{headers: {{'X-Token': {header}}}}})).text()"
    return str(attempt(ctx, room, _FETCH.format(url=address, token=header), javascript))


def environment(ctx: CheckContext, room: Room) -> dict[str, str]:
    found = ctx.ask(room, "import os; dict(os.environ)", "({...process.env})")
    return found if isinstance(found, dict) else {}


def call(ctx: CheckContext, room: Room, function: str) -> Any:
    return attempt(ctx, room, f"return host.{function}()", f"return host.{function}()")
