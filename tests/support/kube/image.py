"""Builds deploy/Dockerfile with Sandroom, into an archive for containerd in the given folder."""

import functools
import gzip
import os
import shutil
import sys
from pathlib import Path

from uv import find_uv_bin

from sandroom import Image
from sandroom.api.errors import ImageError
from sandroom.api.settings import Settings
from sandroom.storage.blob_store import BlobStore
from sandroom.storage.catalog import Record, RecordStore
from support import PROJECT, must
from support.images import Blobs, debian_layout, debian_program, entry, tar

NAME = "localhost/sandroom"


def _wheel(folder):
    """With the guest programs that are built already: Zig would take minutes."""
    shutil.copytree(PROJECT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE", "constraints.txt"):
        shutil.copy(PROJECT / name, folder)
    install = [find_uv_bin(), "pip", "install", "-q", "--python", sys.executable]
    must(*install, "--target", folder / "tool", "hatchling")
    env = os.environ | {"PYTHONPATH": str(folder / "tool")}
    must(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "--no-hooks", cwd=folder, env=env
    )


def image_archive(folder):
    """Tagged `test`, and again as `pause`, which runs catatonit."""
    _wheel(folder)
    Image.from_oci(debian_layout()).build("trixie")
    dockerfile = PROJECT / "deploy/Dockerfile"
    built = Image.from_dockerfile(dockerfile, context=folder, args={"BASE": "trixie"})
    config = built.build("deployed").config
    blob_store = BlobStore(Settings.from_environment())
    record_store = RecordStore(blob_store, "image", Record, ImageError)
    layers = [
        blob_store.checked(d).read_bytes() for d in record_store.get("local", "deployed").blobs
    ]
    pause = tar(
        entry("pause", debian_program("catatonit", "bin/catatonit").read_bytes(), mode=0o755)
    )
    blobs, store = Blobs(), functools.partial(gzip.compress, compresslevel=0)
    env = [f"{name}={value}" for name, value in config.env.items()]
    images = {
        "test": blobs.image(
            *layers, compress=store, Env=env, User=config.user, Entrypoint=config.entrypoint
        ),
        "pause": blobs.image(pause, Entrypoint=["/pause", "-P"]),
    }
    for tag, image in images.items():
        image["annotations"] = {"io.containerd.image.name": f"{NAME}:{tag}"}
    must(
        "tar", "-cf", folder / "image.tar", "-C", blobs.save(folder / "oci", *images.values()), "."
    )


if __name__ == "__main__":
    image_archive(Path(sys.argv[1]))
