"""Mutual TLS between gateways and nodes. Both derive its authority from one shared secret."""

import hashlib
import ssl

from cryptography.hazmat.primitives.asymmetric import ec

from sandroom.api.errors import InvalidRequestError
from sandroom.api.settings import Settings
from sandroom.network.authority import CertificateAuthority

GRACE = 900  # seconds for which a token that was good stays so, while the database is down
_SHORTEST = 32


def cluster_tls(settings: Settings, *, serves: bool) -> ssl.SSLContext:
    if len(secret := settings.cluster_key.strip()) < _SHORTEST:
        raise InvalidRequestError(
            f"SANDROOM_CLUSTER_KEY needs at least {_SHORTEST} characters.",
            "Give every node and gateway the same one, as from `openssl rand -hex 32`.",
        )
    seed = hashlib.sha256(b"sandroom cluster 1 " + secret.encode()).digest()
    key = ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())
    authority = CertificateAuthority("Sandroom cluster", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # pods have no lasting names, and the authority signs only us
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority.certificate.decode())
    authority.load_certificate(context, "node" if serves else "gateway")
    return context
