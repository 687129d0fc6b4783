"""The certificate authorities that the host is set up to trust."""

import functools
import os
import re
import ssl
import sys
from contextlib import suppress
from pathlib import Path

from sandroom.linux.host import ca_bundle

_EXTRA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class TrustStore:
    """Trusted certificates, as a PEM bundle for rooms and as a TLS context for the proxy."""

    def __init__(self, files: tuple[str, ...], folder: str | None, of_tools: bytes = b"") -> None:
        """Reads nothing yet, since a room with no network has one too once it looks up a name."""
        self._files = files
        self._folder = folder
        self._of_tools = of_tools

    @functools.cached_property
    def bundle(self) -> bytes:
        # Take only certificates: a bundle may hold a private key too, and rooms get a copy.
        texts = (Path(file).read_bytes() for file in self._files)
        found = (pem for text in texts for pem in _CERTIFICATE.findall(text))
        usual = b"".join(pem + b"\n" for pem in dict.fromkeys(found))
        return usual + _usable_beside(usual, self._of_tools)

    def unknown_among(self, text: bytes) -> bytes:
        """Gives the text's certificates that this store lacks."""
        return _usable_beside(self.bundle, text) if text else b""

    def new_context(self, more: bytes = b"") -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # As in curl and Go, a company's intermediate certificate is enough without its root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if (bundle := self.bundle + more) or self._folder:
            context.load_verify_locations(capath=self._folder, cadata=bundle.decode() or None)
        if sys.platform == "win32":  # which keeps its authorities in no file
            context.load_default_certs()
        context.set_alpn_protocols(["http/1.1"])
        return context

    @functools.cached_property
    def context(self) -> ssl.SSLContext:
        return self.new_context()


def _usable_beside(bundle: bytes, text: bytes) -> bytes:
    """Leaves out damaged certificates, since one would make a whole bundle unusable."""
    known, usable = set(_CERTIFICATE.findall(bundle)), b""
    for pem in dict.fromkeys(_CERTIFICATE.findall(text)):
        if pem not in known:
            with suppress(ssl.SSLError, ValueError):
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
                usable += pem + b"\n"
    return usable


@functools.lru_cache(maxsize=4)
def _load(files: tuple[tuple[str, int], ...], folder: str | None, of_tools: bytes) -> TrustStore:
    return TrustStore(tuple(file for file, _ in files), folder, of_tools)


def host_trust() -> TrustStore:
    """Returns the host's trust store, which is read again when one of its files changes."""
    from sandroom.network.tool_authorities import tool_authorities

    defaults = ssl.get_default_verify_paths()
    main = defaults.cafile or ca_bundle() or ""
    files = {}
    for file in (main, *(os.environ.get(name, "") for name in _EXTRA_VARIABLES)):
        with suppress(OSError):
            if os.path.isfile(file) and os.access(file, os.R_OK):
                files[os.path.realpath(file)] = os.stat(file).st_mtime_ns
    return _load(tuple(files.items()), defaults.capath, tool_authorities())


def system_context() -> ssl.SSLContext:
    """Makes a context for Sandroom as a client. On Windows, it has that system's store too."""
    context = host_trust().new_context()
    context.load_default_certs()
    return context
