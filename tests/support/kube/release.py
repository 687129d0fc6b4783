"""The chart, installed in a new cluster, with a real PostgreSQL and bucket."""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

import sandroom
from sandroom.cluster.status import run_of
from sandroom.storage import garbage
from support import PROJECT, make_home, must, need
from support.kube.cluster import MACHINE, Cluster, until
from support.kube.image import NAME
from support.services import Postgres, Seaweed

PREVIEWS = "preview.test"
_failures = []


def release():
    if os.geteuid():
        pytest.skip("only root can map the cluster's ids")
    need("apt-get", "ip", "nft", "openssl")
    if _failures:  # or each test would wait for it again
        pytest.fail("The cluster did not start: see the first error.", pytrace=False)
    started = Release()
    try:
        started.install()
    except BaseException as error:
        _failures.append(error)
        with started:
            print(started.diagnosis())
        raise
    return started


class Release(Cluster):
    def install(self):
        folder = Path(tempfile.mkdtemp(prefix="sandroom-image-"))
        try:
            with ThreadPoolExecutor() as workers:
                env = os.environ | {"SANDROOM_HOME": str(make_home(folder / "home"))}
                env["PYTHONPATH"] = str(PROJECT / "tests")
                builder = [sys.executable, "-m", "support.kube.image", folder]
                built = workers.submit(must, *builder, env=env, timeout=1000)
                postgres = self.enter_context(Postgres())
                s3 = self.enter_context(Seaweed())
                self.start()
                built.result()
            self.load(folder / "image.tar")
        finally:
            garbage.discard(folder)

        def inside(url, port):
            return url.replace(f"127.0.0.1:{port}", f"{MACHINE}:{self.way_out(port)}")

        small = {"resources": {"requests": {"cpu": "10m", "memory": "16Mi"}}}
        self.values = {
            "image": {"repository": NAME, "tag": "test"},
            "store": inside(postgres.database(), postgres.port),
            "bucket": inside(s3.bucket(), s3.port),
            "accessKeyId": s3.keys["AWS_ACCESS_KEY_ID"],
            "secretAccessKey": s3.keys["AWS_SECRET_ACCESS_KEY"],
            "previewUrl": f"http://*.{PREVIEWS}",
            "node": small | {"rates": "room = 0.5"},
            "gateway": small,
        }
        self.copy_in(PROJECT / "deploy/chart", "/tmp/chart")
        self.helm("install")
        self.settle()
        service = self.get("service/sandroom-gateway")["spec"]["clusterIP"]
        self.url = f"http://127.0.0.1:{self.way_in(service, 8700)}"
        ceilings = [f"--{name}=unlimited" for name in sandroom.Limits.__struct_fields__]
        self.sandroom("tenant", "set", "local", "--rate=1000000", "--max-snapshots=9999", *ceilings)
        self.token = self.new_token("local")
        until(lambda: self.nodes_seen(self.url) == 2)

    def helm(self, action, *flags, name="sandroom"):
        arguments = [action, name, "/tmp/chart", "--values=-", *flags]
        return self.run("helm", *arguments, input=json.dumps(self.values))

    def sandroom(self, *arguments):
        pod = next(iter(self.ready("gateway")))
        return self.run("kubectl", "exec", pod, "--", "sandroom", *arguments).strip()

    def new_token(self, tenant):
        return self.sandroom("token", "create", "--tenant", tenant)

    def pods(self, component):
        labels = f"app.kubernetes.io/component={component}"
        return {pod["metadata"]["name"]: pod for pod in self.get("pods", "-l", labels)["items"]}

    def ready(self, component):
        """Name: address."""
        return {
            name: pod["status"]["podIP"]
            for name, pod in self.pods(component).items()
            if "deletionTimestamp" not in pod["metadata"]
            and any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
        }

    def gateway_urls(self):
        """Pod: URL."""
        pods = self.ready("gateway").items()
        return {name: f"http://127.0.0.1:{self.way_in(address, 8700)}" for name, address in pods}

    def nodes_seen(self, url):
        try:
            return httpx2.get(f"{url}/api", trust_env=False, timeout=30).json().get("nodes")
        except httpx2.TransportError:
            return None

    def settle(self, nodes=2):
        """Until two gateways are ready, and each can place a room on every node."""
        until(lambda: len(self.ready("gateway")) == 2 and len(self.ready("node")) == nodes)
        urls = self.gateway_urls().values()
        until(lambda: all(self.nodes_seen(url) == nodes for url in urls))

    def node_of(self, room):
        """The pod's name."""
        log = self.run("kubectl", "logs", next(iter(self.ready("gateway"))))
        entries = [json.loads(line) for line in log.splitlines() if '"node.joined"' in line]
        return {entry["run"]: entry["name"] for entry in entries}[run_of(room.id)]

    def kill(self, pod):
        """SIGKILL, with no notice to Kubernetes."""
        (status,) = self.get("pod", pod)["status"]["containerStatuses"]
        container = status["containerID"].partition("://")[2]
        self.run("ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=KILL", container)
