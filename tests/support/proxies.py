"""Proxies on loopback, as a company has them. Each wants the same login."""

import functools
import select
import socket
from urllib.parse import quote

from support import unused_port
from support.images import debian_program
from support.services import Service

USER, PASSWORD = "bot", "made-up-CANARY"


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


class _RealProxy(Service):
    def __init__(self):
        super().__init__()
        self.port = unused_port()

    def url(self, scheme, password=PASSWORD):
        return f"{scheme}://{USER}:{quote(password)}@127.0.0.1:{self.port}"

    def has_led_to(self, authority):
        return authority in (self.folder / "log").read_text()

    def start(self):
        self._launch(self._command(), functools.partial(_listens, self.port))


class Microsocks(_RealProxy):
    def _command(self):
        program = debian_program("microsocks", "bin/microsocks")
        return [program, "-i", "127.0.0.1", "-p", str(self.port), "-u", USER, "-P", PASSWORD]


class Tinyproxy(_RealProxy):
    def _command(self):
        settings = [f"Port {self.port}", "Listen 127.0.0.1", f"BasicAuth {USER} {PASSWORD}"]
        settings += ["LogLevel Connect", "Timeout 600", "MaxClients 50"]
        (self.folder / "config").write_text("\n".join(settings) + "\n")
        return [debian_program("tinyproxy-bin", "bin/tinyproxy"), "-d", "-c", "config"]


def tunnels_to(ports):
    """Makes a `respond` for a proxy that alone knows each HOST:PORT, as a port of loopback."""

    def respond(request):
        if request.method != "CONNECT":  # as Squid's error pages do, it quotes the request
            return f"forwarded {request.headers}".encode()
        if request.path not in ports:
            return 502, {}, b""
        near = request.handler.connection
        with socket.create_connection(("127.0.0.1", ports[request.path])) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                (far if ready is near else near).sendall(data)

    return respond
