"""web_server.py SIZE: serves /small, and SIZE bytes at /large, on a port that it prints."""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BLOCK = bytes(1 << 20)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = 1 << 16  # head and body in one packet
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        is_small = self.path.endswith("/small")  # a bare relay passes a whole URL on
        blocks = [b"ok"] if is_small else [BLOCK] * (int(sys.argv[1]) // len(BLOCK))
        self.send_response(200)
        self.send_header("Content-Length", str(sum(map(len, blocks))))
        self.end_headers()
        self.wfile.writelines(blocks)

    def log_message(self, format: str, *_: object) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
