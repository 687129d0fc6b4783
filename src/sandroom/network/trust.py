"""The certificate authorities that the host is set up to trust."""

import functools
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path

from sandroom.linux.host import ca_bundle

_EXTRA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class TrustStore:
    """Trusted certificates, as a PEM bundle for rooms and as a TLS context for the proxy."""

    def __init__(self, files: tuple[str, ...], folder: str | None) -> None:
        """Reads nothing yet, since a room with no network has one too once it looks up a name."""
        self._files = files
        self._folder = folder

    @functools.cached_property
    def bundle(self) -> bytes:
        # Take only certificates: a bundle may hold a private key too, and rooms get a copy.
        texts = (Path(file).read_bytes() for file in self._files)
        found = (pem for text in texts for pem in _CERTIFICATE.findall(text))
        return b"".join(pem + b"\n" for pem in dict.fromkeys(found))

    @functools.cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.bundle or self._folder:
            context.load_verify_locations(capath=self._folder, cadata=self.bundle.decode() or None)
        context.set_alpn_protocols(["http/1.1"])
        return context


@functools.lru_cache(maxsize=4)
def _load(files: tuple[tuple[str, int], ...], folder: str | None) -> TrustStore:
    return TrustStore(tuple(file for file, _ in files), folder)


def host_trust() -> TrustStore:
    """Returns the host's trust store, which is read again when one of its files changes."""
    defaults = ssl.get_default_verify_paths()
    main = defaults.cafile or ca_bundle() or ""
    files = {}
    for file in (main, *(os.environ.get(name, "") for name in _EXTRA_VARIABLES)):
        with suppress(OSError):
            if os.path.isfile(file):
                files[os.path.realpath(file)] = os.stat(file).st_mtime_ns
    return _load(tuple(files.items()), defaults.capath)
