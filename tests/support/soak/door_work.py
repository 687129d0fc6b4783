"""Work through doors, and with databases and stacks."""

import tempfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from sandroom import Compose, Database, Function, Network, Secret
from support import HOST
from support.soak.excuses import Outcome
from support.soak.tasks import answer, expect, printed, value, work

_WEB_SERVER = """
import socket, sys
listener = socket.create_server(("", 8000))
print("listening", flush=True)
while client := listener.accept()[0]:
    client.recv(65536)
    client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + sys.argv[1].encode())
    client.close()
"""
_STACK = """
services:
  first: {image: host, command: sleep 600, volumes: ["shared:/shared"]}
  second: {image: host, command: sleep 600, volumes: ["shared:/shared"], depends_on: [first]}
volumes: {shared: {}}
"""


class _Mirror(BaseHTTPRequestHandler):
    """Answers with a header backwards, so that a secret arrives but does not enter the room."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers["X-Word"][::-1].encode())

    def log_message(self, *_):
        pass


@contextmanager
def listening():
    """Yields the host and port at which a room reaches a listener on the loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Mirror) as server:
        server.handle_error = lambda *_: None  # a killed server cuts its connections
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"{HOST}:{server.server_port}"
        server.shutdown()


@work(container=40, gvisor=1)
def network(task):
    secrets = {"WORD": Secret(task.word, [task.listener])}
    with task.room(network=Network([task.listener]), secrets=secrets) as room:
        body = printed(room.exec(f'curl -sS -H "X-Word: $WORD" {task.listener}'))
        if "audit log cannot be written" in body:
            raise Outcome("store_failed", body)
        expect(body, task.word[::-1])


@work(container=20, isolate=100)
def host_function(task):
    with task.room(functions={"twice": lambda text: 2 * text}) as room:
        if task.wall == "isolate":
            expect(value(room.run(f"await host.twice('{task.word}')")), 2 * task.word)
        else:
            expect(printed(room.exec(f"host twice x{task.word}")).count(task.word), 2)


@work(container=10)
def approval(task):
    paid, is_approved = [], task.random.random() < 0.5
    with task.room(functions={"pay": Function(lambda n: paid.append(n), approval=True)}) as room:
        result = room.exec("host pay 7", on_approval=lambda call: is_approved)
        if is_approved or "denied" not in result.stderr:
            printed(result)
        expect(paid, [7] if is_approved else [])


@work(container=10, is_saved=False)  # its server is a process, which a restart ends
def preview(task):
    with task.room() as room:
        server = room.spawn(["python", "-ISc", _WEB_SERVER, task.word])
        expect(next(iter(server)), "listening\n")
        expect(answer(task.http.get(room.expose(8000))).text, task.word)


def _database(task, engine):
    with task.made(Database(engine, client=task.client, wall=task.wall)) as database:
        database.execute(f"CREATE TABLE t AS SELECT '{task.word}' AS word")
        with database.transaction() as transaction:
            transaction.execute("INSERT INTO t SELECT word FROM t")
        with task.made(database.fork()) as fork:
            expect(fork.query("SELECT word FROM t").rows, [(task.word,)] * 2)


@work(container=2)
def postgres(task):
    _database(task, "postgres")


@work(container=5)
def sqlite(task):
    _database(task, "sqlite")


@work(container=6, is_saved=False)
def compose(task):
    with tempfile.TemporaryDirectory(prefix="stack") as folder:
        (path := Path(folder, "compose.yaml")).write_text(_STACK)
        with Compose(path, client=task.client, wall=task.wall) as stack:
            first, second = map(task.made, stack.values())
            printed(first.exec(f"echo {task.word} > /shared/note", user="root"))
            found = second.exec("getent hosts first > /dev/null && cat /shared/note")
            expect(printed(found), f"{task.word}\n")
