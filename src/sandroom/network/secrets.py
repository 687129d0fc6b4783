"""Swaps placeholders for secrets on the way out, and masks them on the way back."""

import base64
import binascii
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sandroom.api.rules import Rule
from sandroom.api.specs import Secret
from sandroom.network.http1 import Headers
from sandroom.network.policy import Destination, Refusal

_SHORTEST_MASKED = 8  # a shorter value would turn up by chance, and downloads would be damaged
_MAX_ALIASES = 16


class _StoredSecret(NamedTuple):
    name: str
    placeholder: bytes
    value: bytes
    rules: list[Rule]


class Masker:
    """Overwrites secrets in a stream with asterisks. It does not recognise encoded forms."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values: list[bytes] = []
        self._held_back = b""
        self.add(values)

    def add(self, values: Sequence[bytes]) -> None:
        self._values += [value for value in values if len(value) >= _SHORTEST_MASKED]

    def mask(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data

    def feed(self, data: bytes) -> bytes:
        """Masks a piece of the stream.

        Only an ending that could begin a secret is held back, so event streams do not stall.
        """
        data = self.mask(self._held_back + data)
        cut = len(data)
        for value in self._values:
            start = data.find(value[:1], max(len(data) - len(value) + 1, 0))
            while start >= 0 and not value.startswith(data[start:]):
                start = data.find(value[:1], start + 1)
            if start >= 0:
                cut = min(cut, start)
        self._held_back = data[cut:]
        return data[:cut]

    def finish(self) -> bytes:
        rest, self._held_back = self._held_back, b""
        return rest


class Injection(NamedTuple):
    """Headers with secrets put in, the names of those secrets, and the response's masker."""

    headers: Headers
    used: list[str]
    masker: Masker
    withheld: str = ""  # why a registry's login was left out, if one was


def _why_withheld(to: Destination, is_permitted: bool) -> str:
    if not is_permitted:
        return (
            f"{to} wants a login. The host's is lent only for reading, and only under the path "
            "that its tool's settings name. Name this folder there too, with the same login."
        )
    return (
        f"{to} wants a login. The host's is sent only over HTTPS with a verified certificate. Name "
        "the authority in pip's cert or npm's cafile, and drop trusted-host, strict-ssl=false or "
        "the like."
    )


def _swap(name: bytes, value: bytes, secret: _StoredSecret) -> bytes:
    """Replaces the placeholder in a header's value, also inside Basic credentials."""
    if name.lower() == b"authorization" and value[:6].lower() == b"basic ":
        try:
            credentials = base64.b64decode(value[6:].strip(), validate=True)
        except binascii.Error:
            credentials = b""
        if secret.placeholder in credentials:
            return value[:6] + base64.b64encode(
                credentials.replace(secret.placeholder, secret.value)
            )
    return value.replace(secret.placeholder, secret.value)


class Vault:
    """A room's secrets. The room itself gets only their placeholders."""

    def __init__(self) -> None:
        self.placeholders: dict[str, str] = {}
        self._aliases: dict[str, list[str]] = {}  # other rooms' placeholders, newest first
        self._secrets: dict[str, _StoredSecret] = {}

    def accepted(self) -> dict[str, list[str]]:
        """Gives, for each secret, every placeholder that the room's processes may hold."""
        return {n: [own, *self._aliases.get(n, ())] for n, own in self.placeholders.items()}

    def accept(self, placeholders: Mapping[str, Sequence[str]]) -> None:
        """Lets what restored processes hold stand for this room's secrets of the same names."""
        for name, held in placeholders.items():
            own = self.placeholders.setdefault(name, held[0])
            known = dict.fromkeys([*held, *self._aliases.get(name, ())])
            self._aliases[name] = [alias for alias in known if alias != own][:_MAX_ALIASES]

    def set(self, name: str, secret: Secret | None) -> str:
        """Sets a secret, or revokes it with None. Returns its placeholder, which never changes."""
        placeholder = self.placeholders.setdefault(name, f"sandroom-secret-{os.urandom(12).hex()}")
        self._secrets.pop(name, None)
        if secret:
            self._secrets[name] = _StoredSecret(
                name, placeholder.encode(), secret.value.encode(), secret.rules()
            )
        return placeholder

    def secrets_for(self, to: Destination) -> list[_StoredSecret]:
        return [s for s in self._secrets.values() if any(rule.covers(*to) for rule in s.rules)]

    def inject(
        self,
        to: Destination,
        is_verified: bool,
        method: str,
        path: str,
        headers: Headers,
        logins: Collection[str] = (),
    ) -> Injection:
        """Puts into a request's headers the secrets whose rules allow that request.

        `logins` names those of the host's registries, which a tool sends unasked. Where one may not
        go, the request goes on without its header, since the server may need none.
        """
        secrets = self.secrets_for(to)
        used, masked, withheld = [], [secret.value for secret in secrets], ""
        may_send = is_verified or to.is_host_loopback
        aliased = [
            secret._replace(placeholder=alias.encode())
            for secret in secrets
            for alias in self._aliases.get(secret.name, ())
        ]
        for secret in (*secrets, *aliased):
            swapped = [(name, _swap(name, value, secret)) for name, value in headers]
            if swapped == headers:
                continue
            is_permitted = any(r.covers(*to) and r.permits(method, path) for r in secret.rules)
            if secret.name in logins and not (is_permitted and may_send):
                headers = [old for old, new in zip(headers, swapped, strict=True) if old == new]
                withheld = _why_withheld(to, is_permitted)
                continue
            if not is_permitted:
                continue
            if not secret.value:
                raise Refusal(
                    f"The secret {secret.name} has not been given again since the room's last "
                    "process ended. Pass it to Room.connect(id, secrets=), or to set_secret."
                )
            if not may_send or method == "TRACE":
                raise Refusal(
                    f"The secret {secret.name} is sent only over HTTPS with a verified "
                    "certificate, and never with TRACE."
                )
            for _, value in set(swapped) - set(headers):
                if value[:6].lower() == b"basic ":  # a server could echo the encoded form
                    masked.append(value[6:])
            headers = swapped
            used.append(secret.name)
        if used:  # a compressed echo could not be masked
            headers = [header for header in headers if header[0].lower() != b"accept-encoding"]
            headers.append((b"Accept-Encoding", b"identity"))
        return Injection(headers, used, Masker(masked), withheld)
