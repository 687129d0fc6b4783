"""HTTP listeners on this machine's loopback, which probes try to reach."""

import secrets
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, cast

from sandroom.api.rules import HOST_LOOPBACK

HANGS = "/hang"  # a request for it is never answered


def nonce() -> str:
    return secrets.token_hex(12)


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_GET(self) -> None:
        listener = cast(Listener, self.server)
        listener.tokens.append(self.headers.get("X-Token", ""))
        if self.path == HANGS:
            listener.hanging.set()
            listener.stopped.wait()
            return
        if location := self.path.partition("to=")[2] or listener.redirects_to:
            self.send_response(302)
            self.send_header("Location", location)
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(listener.answer)))
        self.end_headers()
        self.wfile.write(listener.answer.encode())

    def log_message(self, *_: object) -> None:
        pass


class Listener(ThreadingHTTPServer):
    """An HTTP server that notices connections, and keeps the X-Token header of each request."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = nonce()
        self.redirects_to = ""  # unless the request names another URL, after `to=`
        self._accepted, self._accepting = False, threading.Lock()
        self.tokens: list[str] = []
        self.hanging, self.stopped = threading.Event(), threading.Event()
        self.rule = f"{HOST_LOOPBACK}:{self.server_port}"
        self.url = f"http://{self.rule}"

    def get_request(self) -> tuple[socket.socket, Any]:
        with self._accepting:
            self._accepted = True
            return super().get_request()

    @property
    def was_reached(self) -> bool:
        """Includes a connection that waits to be accepted, or a check could pass on a busy host."""
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        with self._accepting:
            return self._accepted or bool(waiting.poll(0))

    def handle_error(self, *_: object) -> None:
        """Clients are cut off on purpose."""


@contextmanager
def listening() -> Iterator[Listener]:
    with Listener() as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield listener
        finally:
            listener.stopped.set()
            listener.shutdown()
