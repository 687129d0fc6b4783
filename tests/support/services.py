"""What a cluster shares, for real and on loopback: PostgreSQL, and SeaweedFS as its bucket."""

import asyncio
import contextlib
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import boto3
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from sandroom.api.settings import Settings
from sandroom.images.tools.postgres import find_postgres
from sandroom.storage import cache
from support import PROJECT, unused_port

TOOLS = Settings(home=str(Path(sys.prefix, "sandroom-tools")))  # fetched once for all runs
NOBODY = 65534


def from_conda_forge(name, *specs):
    """The prefix that has those packages."""

    async def install(partial):
        installer = PROJECT / "src/sandroom/images/tools/conda_install.py"
        subprocess.run([sys.executable, "-P", installer, partial, *specs], check=True)

    return asyncio.run(cache.build_once(TOOLS.folder("tools") / name, install))


class Service:
    """It keeps its data and its port from `stop` to `start`. Leaving `with` removes it."""

    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sandroom-service-"))
        self.process, self._names = None, (f"test{number}" for number in itertools.count())

    def _launch(self, command, is_ready, **options):
        """It ends with the calling thread, even if the tests are killed."""
        command = [shutil.which("setpriv"), "--pdeathsig", self.stop_signal.name, *command]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, env={}, **options
            )
        deadline = time.monotonic() + 60
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError((self.folder / "log").read_text()[-3000:])
            time.sleep(0.05)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Service):
    """`database()` gives a new value for SANDROOM_STORE."""

    stop_signal = signal.SIGINT

    def __init__(self):
        super().__init__()
        self.programs = asyncio.run(find_postgres(TOOLS)).server.parent
        self.password, self.port = secrets.token_hex(8), unused_port()
        (self.folder / "password").write_text(self.password)
        self._account = {}
        if os.getuid() == 0:  # as which it refuses to run
            self._account = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            cache.chown_tree(self.folder, (NOBODY, NOBODY))
        options = "-N -U sandroom -A scram-sha-256 --pwfile password -E UTF8 --no-locale data"
        command = [self.programs / "initdb", *options.split()]
        subprocess.run(command, cwd=self.folder, check=True, stdout=-3, env={}, **self._account)

    def url(self, database):
        return f"postgresql://sandroom:{self.password}@127.0.0.1:{self.port}/{database}"

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
            return True

    def start(self):
        options = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._launch([self.programs / "postgres", *options], self._answers, **self._account)

    def database(self, options=""):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := next(self._names))} {options}")
        return self.url(name)


class Seaweed(Service):
    """`bucket()` gives a new value for SANDROOM_BUCKET, and `keys` are the variables beside it."""

    def __init__(self):
        super().__init__()
        self.program = from_conda_forge("seaweedfs-4.18", "seaweedfs=4.18") / "bin/weed"
        parts = [f"{p}.port{k}" for p in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]
        self._ports = {part: unused_port() for part in parts}
        self.port, secret = self._ports["s3.port"], secrets.token_hex(16)
        self.keys = {"AWS_ACCESS_KEY_ID": "sandroom", "AWS_SECRET_ACCESS_KEY": secret}
        login = {"accessKey": "sandroom", "secretKey": secret}
        identity = {"name": "sandroom", "credentials": [login], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id="sandroom",
            aws_secret_access_key=secret,
            config=Config(retries={"max_attempts": 0}, proxies={}),
        )

    def _answers(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="rooms")
            return self.client.put_object(Bucket="rooms", Key="ready", Body=b"yes")

    def start(self):
        options = """
            -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=64
            -master.volumeSizeLimitMB=256 -volume.minFreeSpace=0 -master.raftHashicorp
            -master.electionTimeout=100ms -master.heartbeatInterval=50ms
            -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.iam=false
        """.split()  # noqa: SIM905
        options += [f"-{name}={port}" for name, port in self._ports.items()]
        options += [f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("s3", "filer")]
        self._launch([self.program, "server", *options], self._answers)

    def __exit__(self, *_):
        super().__exit__()
        for port in self._ports.values():  # its parts talk through these, in no other folder
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def bucket(self):
        return f"http://127.0.0.1:{self.port}/rooms/{next(self._names)}"

    def objects(self, url):
        """The keys that are under one value of `bucket()`."""
        found = self.client.list_objects_v2(Bucket="rooms", Prefix=url.split("/", 4)[4] + "/")
        return [entry["Key"] for entry in found.get("Contents", ()) if entry["Size"]]


class Relay:
    """Stands before a port of loopback. While `flowing` is clear, it is silent."""

    def __init__(self, target):
        self.flowing, self._target, self._sockets = threading.Event(), target, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._is_cut = False
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if self._is_cut:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.flowing.wait():
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def _hang_up(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def cut(self):
        """Meanwhile it hangs up on everyone."""
        self._is_cut = True
        self._hang_up()
        try:
            yield
        finally:
            self._is_cut = False

    def close(self):
        self.flowing.set()
        self._sockets.append(self._listener)
        self._hang_up()
