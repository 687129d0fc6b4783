"""Images, layouts and registries that the tests make for themselves."""

import asyncio
import base64
import functools
import gzip
import hashlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import msgspec

from sandroom.api.operations.table import result_type
from sandroom.images.oci import this_architecture
from sandroom.sdk.transport.embedded import embedded
from sandroom.service.handler import Caller
from sandroom.storage.cache import build_once
from support import eventually, must, need, run, unused_port

OCI = "application/vnd.oci.image"
_DOWNLOADS = tempfile.TemporaryDirectory()


def apt_download(folder, *arguments):
    """Runs an apt-get command that only downloads, into `folder`. The host is left as it is."""
    need("apt-get", "dpkg")
    private = Path(_DOWNLOADS.name)
    lists = ["-o", f"Dir::State::Lists={private}/lists", "-o", f"Dir::Cache={private}/cache"]
    if run("apt-get", *arguments, cwd=folder).returncode:  # the host's lists are stale
        if not (private / "lists").exists():
            (private / "lists/partial").mkdir(parents=True)
            run("apt-get", *lists, "update")
        must("apt-get", *lists, *arguments, cwd=folder)


@functools.cache
def debian_program(package, path):
    """Unpacked, not installed."""
    apt_download(folder := Path(_DOWNLOADS.name), "download", package)
    must("dpkg", "-x", next(folder.glob(f"{package}_*.deb")), folder / package)
    return next((folder / package).rglob(path))


def cached(name, build):
    """A folder that lasts as long as this Python's environment."""
    (tools := Path(sys.prefix, "sandroom-tools")).mkdir(exist_ok=True)
    return asyncio.run(build_once(tools / name, lambda to: asyncio.to_thread(build, to)))


def _bootstrap(folder):
    """Stands in for debian:trixie-slim, so that no image registry is needed."""
    sites = must("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next(site for site in sites if site.rstrip("/").endswith("/debian"))
    must(
        *("unshare", "--mount", "--pid", "--kill-child", "--mount-proc"),
        *(debian_program("mmdebstrap", "bin/mmdebstrap"), "--variant=apt", "--mode=root"),
        *("--dpkgopt=force-unsafe-io", "trixie", folder / "root.tar", f"deb {mirror} trixie main"),
        env=os.environ | {"TMPDIR": str(folder)},
        timeout=900,
    )
    blobs = Blobs()
    image = blobs.image((folder / "root.tar").read_bytes(), Env=["PATH=/usr/sbin:/usr/bin"])
    blobs.save(folder / "oci", image)
    (folder / "root.tar").unlink()


def debian_layout():
    """Gives an OCI layout of Debian 13. Only root can make it, and names it for other accounts."""
    return Path(os.environ.get("TEST_DEBIAN_LAYOUT") or cached("trixie-1", _bootstrap) / "oci")


def entry(name, content=None, **fields):
    """A file, a folder if the name ends in a slash, or whatever `fields` say."""
    info = tarfile.TarInfo(name)
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    data = content.encode() if isinstance(content, str) else content or b""
    info.size = len(data)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def tar(*entries, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


@functools.cache
def busybox_layer():
    """With /bin as a link, as most systems have it now."""
    program = debian_program("busybox-static", "bin/busybox")
    names = set(must(program, "--list").split()) - {"busybox"}
    return tar(
        entry("usr/bin/busybox", program.read_bytes(), mode=0o755),
        *(symlink(f"usr/bin/{name}", "busybox") for name in sorted(names)),
        symlink("bin", "usr/bin"),
        entry("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:500:600::/home/app:/bin/sh\n"),
        entry("etc/group", "root:x:0:\napp:x:600:\nstaff:x:50:\n"),
        entry("root/", mode=0o700),
        entry("home/app/", uid=500, gid=600),
    )


def host_files(*paths):
    """Entries for programs of the host, with the libraries that they need."""
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", *paths).stdout)
    return [entry(p[1:], Path(p).read_bytes(), mode=0o755) for p in sorted({*paths, *libraries})]


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Blobs(dict):
    """An image's blobs, by digest."""

    def add(self, kind, data, **more):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self[digest(data)] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data), **more}

    def image(self, *layers, compress=None, architecture=None, diff_ids=None, **config):
        compress = compress or functools.partial(gzip.compress, compresslevel=1, mtime=0)
        platform = {"os": "linux", "architecture": architecture or this_architecture()}
        root = {"type": "layers", "diff_ids": diff_ids or [digest(layer) for layer in layers]}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self.add("config.v1+json", {**platform, "config": config, "rootfs": root}),
            "layers": [self.add("layer.v1.tar+gzip", compress(layer)) for layer in layers],
        }
        return self.add("manifest.v1+json", manifest, platform=platform)

    def index(self, *images):
        index = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": images}
        return self.add("index.v1+json", index)

    def save(self, folder, *images):
        (folder / "blobs/sha256").mkdir(parents=True)
        for name, data in self.items():
            (folder / "blobs" / name.replace(":", "/")).write_bytes(data)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": images}))
        return folder

    def push(self, address, name, tag, top):
        with httpx2.Client(base_url=f"http://{address}/v2/{name}/", trust_env=False) as client:
            for key, data in self.items():  # children come before their parents
                if data.startswith(b'{"schemaVersion"'):
                    kind = {"Content-Type": json.loads(data)["mediaType"]}
                    for version in (key, *[tag] * (key == top["digest"])):
                        done = client.put(f"manifests/{version}", content=data, headers=kind)
                        assert done.status_code == 201, done.text
                else:
                    place = client.post("blobs/uploads/").headers["Location"]
                    client.put(f"{place}&digest={key}", content=data).raise_for_status()


def layout(folder, *layers, **options):
    blobs = Blobs()
    return blobs.save(folder, blobs.image(*layers, **options))


@contextmanager
def registry(storage, auth=None):
    """Debian's registry, on loopback. Gives its address."""
    port = unused_port()
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": f"127.0.0.1:{port}"},
        **({"auth": auth} if auth else {}),
    }
    (file := storage.with_name(f"registry-{port}.yml")).write_text(json.dumps(settings))
    command = [debian_program("docker-registry", "bin/docker-registry"), "serve", file]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with subprocess.Popen(command, env={}, **quiet) as server:
        try:
            eventually(listens)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


class TokenIssuer:
    """A registry's token service. A repository whose name ends in "private" needs `login`."""

    def __init__(self, folder, login):
        import trustme
        from cryptography.hazmat.primitives import serialization

        authority = trustme.CA(key_type=trustme.KeyType.RSA)
        self._login, self._certificate = login, folder / "issuer.pem"
        authority.cert_pem.write_to_path(self._certificate)
        self._key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)

    def auth(self, realm):
        """The settings of a registry that trusts it."""
        names = {"realm": realm, "service": "tests", "issuer": "test"}
        return {"token": names | {"rootcertbundle": str(self._certificate)}}

    def token(self, scope, *, lifetime=3600, service="tests", may=True):
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding

        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        kind, name, action = scope.split(":")
        claims = {"iss": "test", "aud": service, "exp": int(time.time()) + lifetime, "nbf": 0}
        claims["access"] = [{"type": kind, "name": name, "actions": [action] * may}]
        certificate = "".join(self._certificate.read_text().splitlines()[1:-1])
        header = {"alg": "RS256", "x5c": [certificate]}
        signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        signature = self._key.sign(signed, padding.PKCS1v15(), hashes.SHA256())
        return (signed + b"." + encode(signature)).decode()

    def __call__(self, request):
        asked = httpx2.URL(request.path).params
        is_private = asked["scope"].endswith("private:pull")
        may = not is_private or request.headers["Authorization"] == self._login
        token = self.token(asked["scope"], service=asked["service"], may=may)
        return json.dumps({"token": token}).encode()


def sh(room, command, **options):
    result = room.exec(command, **options)
    assert result.ok, result.stderr
    return result.stdout.strip()


def blob_store_files(home=None):
    """All that the blob store holds, but for the insides of unpacked layers."""
    blob_store = Path(home or os.environ["SANDROOM_HOME"], "depot")
    places = ("blobs/*", "trees/*", "drafts/*", "images/*/*", "steps/*/*", "uploads/*/*")
    return {
        str(path.relative_to(blob_store)) for place in places for path in blob_store.glob(place)
    }


def call(tenant, op, policy=None):
    """As a server would, after the operation and before its result has been through JSON."""
    op = msgspec.json.decode(msgspec.json.encode(op), type=type(op))
    work = embedded().dispatcher.dispatch(Caller(tenant, policy=policy), op)
    result = asyncio.run_coroutine_threadsafe(work, embedded()._loop).result()
    return msgspec.json.decode(msgspec.json.encode(result), type=result_type(type(op)))
