"""npm_registry.py COUNT: serves that many generated packages, on a port that it prints.

The packages form a binary tree below `p1`, and each exports the size of its subtree.
"""

import base64
import hashlib
import io
import json
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_MODULES = 12  # in each package


def _package(number: int, count: int) -> tuple[dict[str, Any], bytes]:
    """Returns a package's manifest and its tarball."""
    children = [f"p{child}" for child in (2 * number, 2 * number + 1) if child <= count]
    manifest: dict[str, Any] = {"name": f"p{number}", "version": "1.0.0"}
    manifest["dependencies"] = dict.fromkeys(children, "^1.0.0")
    total = "".join(f" + require('{child}')" for child in children)
    files = {"package.json": json.dumps(manifest), "index.js": f"module.exports = 1{total}\n"}
    for module in range(_MODULES):
        lines = (f"exports.f{n} = x => x * {number * module + n}\n" for n in range(100))
        files[f"lib/m{module}.js"] = "".join(lines)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return manifest, packed.getvalue()


class Registry(ThreadingHTTPServer):
    request_queue_size = 128  # npm opens 15 connections at once

    def __init__(self, count: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.packages = {f"p{number}": _package(number, count) for number in range(1, count + 1)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = 1 << 16  # head and body in one packet
    disable_nagle_algorithm = True
    server: Registry

    def do_GET(self) -> None:
        name, _, file = self.path[1:].partition("/")
        manifest, body = self.server.packages[name]
        if not file:
            dist = {
                "tarball": f"http://{self.headers['Host']}/{name}/-/{name}-1.0.0.tgz",
                "integrity": f"sha512-{base64.b64encode(hashlib.sha512(body).digest()).decode()}",
            }
            versions = {"1.0.0": manifest | {"dist": dist}}
            listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
            body = json.dumps(listing).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *_: object) -> None:
        pass


if __name__ == "__main__":
    registry = Registry(int(sys.argv[1]))
    print(registry.server_port, flush=True)
    registry.serve_forever()
