"""ADD from a URL. A step on the host's system downloads it, so the build's network rules hold."""

import posixpath
import re
from typing import NamedTuple
from urllib.parse import unquote

from sandroom.api import images as model
from sandroom.api.specs import Network
from sandroom.images.dockerfile.words import Malformed

MODE = 0o600  # as in Docker
_FOLDER = "/tmp/download"
_REMOTE = re.compile(r"[a-z+]{1,10}://|git@")
_WEB_URL = re.compile(r"https?://[^/?#]+([^?#]*).*")
_SCRIPT = """
import hashlib, os, sys, urllib.request
url, path, checksum = sys.argv[1:]
os.makedirs(os.path.dirname(path), exist_ok=True)
request = urllib.request.Request(url, headers={"User-Agent": "sandroom"})
digest = hashlib.new(checksum.partition(":")[0] or "sha256")
try:
    with urllib.request.urlopen(request, timeout=60) as answer, open(path, "wb") as file:
        while chunk := answer.read(1 << 20):
            digest.update(chunk)
            file.write(chunk)
except Exception as error:
    sys.exit(f"The download failed: {error}")
if answer.length:
    sys.exit("The download ends early.")
if checksum not in ("", found := f"{digest.name}:{digest.hexdigest()}"):
    sys.exit(f"The checksum does not match: the download has {found}.")
"""


class Download(NamedTuple):
    step: model.Run
    source: str  # of a CopyFrom that takes the file from the step's image


def is_remote(source: str) -> bool:
    return bool(_REMOTE.match(source))


def download(url: str, checksum: str, network: Network, label: str) -> Download:
    if not (found := _WEB_URL.fullmatch(url)) or found[1].endswith(".git"):
        raise Malformed("ADD from git is not supported", "Use RUN with git, and --allow.")
    if not re.fullmatch("(sha(256|384|512):[0-9a-f]{64,128})?", checksum):
        raise Malformed("--checksum takes sha256:DIGEST")
    name = posixpath.basename(unquote(found[1]).rstrip("/"))
    if name in ("", ".", "..") or not name.isprintable():
        name = "__unnamed__"
    path = f"{_FOLDER}/{name}"
    command = ("python3", "-I", "-c", _SCRIPT, url, path, checksum)
    step = model.Run(label=label, command=command, network=network, image_sources="none")
    return Download(step, re.sub(r"[*?[]", r"[\g<0>]", path))
