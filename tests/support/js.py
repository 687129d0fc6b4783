"""The npm package as `npm pack` makes it, and the hosts that run it. All traffic is on loopback."""

import functools
import hashlib
import http.client
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import zlib
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

from sandroom.walls.isolate import guest
from support import PROJECT, must, need

PINNED = [
    *("lodash@4.18.1", "marked@18.4.2", "zod@4.6.7", "cheerio@1.2.0"),
    *("typescript@7.1.2", "workerd@1.20261211.1", "ws@8.23.4"),
]
INSTALL = ("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", ".")
PLAYER = Path(__file__).with_name("isolate_vectors.mjs")
_scratch = tempfile.TemporaryDirectory(prefix="sandroom-js-")

NODE_HOST = """
import { createInterface } from "node:readline";
import * as sandroom from "sandroom";
import { play } from "./isolate_vectors.mjs";
for await (const line of createInterface(process.stdin)) {
  console.log(JSON.stringify(await play(sandroom, JSON.parse(line))));
}
"""
BROWSER_HOST = """async (steps) => {
  const sandroom = await import("/node_modules/sandroom/src/browser.js");
  const { play } = await import("/isolate_vectors.mjs");
  return JSON.stringify(await play(sandroom, JSON.parse(steps)));
}"""
WORKERD_HOST = """
import * as sandroom from "sandroom";
import { play } from "./isolate_vectors.mjs";
export default { fetch: async (asked) => Response.json(await play(sandroom, await asked.json())) };
"""
WORKERD_CONFIG = """
using Workerd = import "/workerd/workerd.capnp";
const config :Workerd.Config = (
  services = [
    (name = "main", worker = (compatibilityDate = "2025-01-01", modules = [%s])),
    (name = "internet", network = (allow = [%s])),
  ],
  sockets = [(name = "http", http = (), service = "main")],
);
"""


def other_guest(mark):
    """(build, module): the same code under another build's name."""
    build = hashlib.sha256(mark).digest()
    return build, guest.own_code().replace(guest.load().build, build)


def sealed(build, guest, index, contents, version=1):
    """A snapshot with a right digest, whatever it holds."""
    packed, index = guest and zlib.compress(guest, 1), json.dumps(index).encode()
    rest = struct.pack("<32sII", build, len(packed), len(index)) + packed
    rest += zlib.compress(index + contents)
    return (
        struct.pack("<16sI32s", b"sandroom-isolate", version, hashlib.sha256(rest).digest()) + rest
    )


def opened(data):
    """(build, guest, index, contents)."""
    build, guest_size, index_size = struct.unpack_from("<32sII", data, 52)
    packed, body = data[92 : 92 + guest_size], zlib.decompress(data[92 + guest_size :])
    index = json.loads(body[:index_size])
    return build, packed and zlib.decompress(packed), index, body[index_size:]


def checkout(folder):
    """What packing needs, as a fresh clone has it after the Python build."""
    ignored = shutil.ignore_patterns("guest", "node_modules", "LICENSE", "NOTICE")
    shutil.copytree(PROJECT / "js", folder / "js", ignore=ignored)
    (built := folder / "src/sandroom/_guest").mkdir(parents=True)
    for name in ("isolate.wasm", "LICENSE.quickjs", "LICENSE.packages", "released.txt"):
        shutil.copy(guest.GUEST_FILE.with_name(name), built)
    shutil.copytree(guest.GUEST_FILE.with_name("bundles"), built / "bundles")
    for name in ("LICENSE", "NOTICE"):
        shutil.copy(PROJECT / name, folder)
    return folder / "js"


@functools.cache
def application():
    """A project that has installed the package. To it, `other_guest(b"released")` was released."""
    need("node", "npm")
    source, folder = checkout(Path(_scratch.name, "checkout")), Path(_scratch.name, "application")
    with open(source.parent / "src/sandroom/_guest/released.txt", "a") as released:
        released.write(f"\n{hashlib.sha256(other_guest(b'released')[1]).hexdigest()}\n")
    must("npm", "pack", cwd=source)
    folder.mkdir()
    (folder / "package.json").write_text('{"type": "module"}')
    must(*INSTALL, "--prefer-offline", *source.glob("*.tgz"), *PINNED, cwd=folder)
    shutil.copy(PLAYER, folder)
    return folder


def run_node(script):
    return must("node", "--input-type=module", input=script, cwd=application())


def check_types(source):
    (application() / "typed.ts").write_text(source)
    flags = ("--noEmit", "--strict", "--target", "es2022", "--module", "nodenext")
    (tsc,) = application().glob("node_modules/@typescript/typescript-*/lib/tsc")
    must(tsc, *flags, "typed.ts", cwd=application())


def snippets(language):
    manual = (PROJECT / "docs/reference/javascript.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)


@contextmanager
def started(*command, **options):
    program = shutil.which(command[0])
    with subprocess.Popen([program, *command[1:]], cwd=application(), env={}, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def node_host():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with started("node", "--input-type=module", "-e", NODE_HOST, **pipes) as node:

        def play(steps):
            print(json.dumps(steps), file=node.stdin, flush=True)
            return json.loads(node.stdout.readline())

        yield play


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def chromium(*loopback_names):
    """Playwright talks over a pipe, and no other name resolves."""
    need("chromium")
    rules = [f"MAP {name} 127.0.0.1" for name in loopback_names]
    rules += ["MAP * ~NOTFOUND", "EXCLUDE 127.0.0.1"]
    flags = ["--no-proxy-server", f"--host-resolver-rules={', '.join(rules)}"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=flags)
        yield browser
        browser.close()


@contextmanager
def chromium_page():
    """At the application's root."""
    handler = functools.partial(QuietFiles, directory=application())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            page = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
            page.goto("/")
            yield page
        finally:
            server.shutdown()


@contextmanager
def chromium_host(in_worker=False):
    """A worker has a smaller stack than a page."""
    with chromium_page() as page:
        scope = page
        if in_worker:
            (application() / "idle.js").touch()
            with page.expect_worker() as event:
                page.evaluate("void (window.worker = new Worker('/idle.js', { type: 'module' }))")
            scope = event.value
        yield lambda steps: json.loads(scope.evaluate(BROWSER_HOST, json.dumps(steps)))


@contextmanager
def workerd(source, *files, reaches_loopback=False):
    """Gives a function that posts to the worker. The package is resolved as a bundler would."""
    folder = application()
    package = json.loads((folder / "node_modules/sandroom/package.json").read_text())
    entry = Path("node_modules/sandroom", package["exports"]["."]["workerd"])
    client = Path("node_modules/sandroom", package["exports"]["./client"]["default"])
    source = source.replace('from "sandroom"', f'from "./{entry}"')
    (folder / "worker.js").write_text(source.replace('"sandroom/client"', f'"./{client}"'))
    paths = [folder / name for name in ("worker.js", PLAYER.name, *files)]
    for pattern in ("src/**/*.js", "guest/*.js", "guest/*.wasm"):
        paths += (folder / "node_modules/sandroom").glob(pattern)
    modules = [
        f'(name = "{name}", {"wasm" if name.suffix == ".wasm" else "esModule"} = embed "{name}")'
        for name in (path.relative_to(folder) for path in paths)
    ]
    config = folder / f"{os.urandom(4).hex()}.capnp"
    config.write_text(WORKERD_CONFIG % (", ".join(modules), '"127.0.0.1/32"' * reaches_loopback))
    (program,) = folder.glob("node_modules/@cloudflare/workerd-*/bin/workerd")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, given = listener.getsockname()[1], listener.fileno()
        with started(program, "serve", config, f"--socket-fd=http={given}", pass_fds=[given]):
            listener.close()  # so that a worker that died refuses connections
            post(port, "[]", "OPTIONS")  # it has read its files once it answers
            yield functools.partial(post, port)


def post(port, body, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=200)
    try:
        connection.request(method, "/", body)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


@contextmanager
def workerd_host():
    with workerd(WORKERD_HOST) as send:
        yield lambda steps: json.loads(send(json.dumps(steps)))


HOSTS = {
    "node": node_host,
    "chromium": chromium_host,
    "chromium-worker": functools.partial(chromium_host, in_worker=True),
    "workerd": workerd_host,
}
