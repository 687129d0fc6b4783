"""bare_relay.py PORT: relays to that port of the loopback, from a port that it prints.

It is the least that a proxy can do: a blocking splice each way, with no rule, count or record.
"""

import fcntl
import os
import socket
import sys
import threading
from contextlib import suppress

PIPE_SIZE = 1 << 20


def pump(source: socket.socket, sink: socket.socket) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
    with suppress(ConnectionError):
        while left := os.splice(source.fileno(), writer, PIPE_SIZE):
            while left:
                left -= os.splice(reader, sink.fileno(), left)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
    os.close(reader)
    os.close(writer)


def serve(client: socket.socket, port: int) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        if (first := client.recv(4096)).startswith(b"CONNECT "):
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            server.sendall(first)
        sending = threading.Thread(target=pump, args=(client, server))
        sending.start()
        pump(server, client)
        sending.join()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # as a room's proxy has
    print(listener.getsockname()[1], flush=True)
    while True:
        serve(listener.accept()[0], int(sys.argv[1]))
