"""How a gateway talks to the Kubernetes API server."""

import asyncio
import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sandroom.cluster import discovery

AUTHORITY = x509.BasicConstraints(ca=True, path_length=None)


def issue(name, extension, issuer=None):
    """Gives a name, its key and its certificate, which has no key identifiers."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer_name, issuer_key, *_ = issuer or (subject, key)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    )
    signed = builder.add_extension(extension, critical=False).sign(issuer_key, hashes.SHA256())
    return subject, key, signed.public_bytes(Encoding.PEM)


@pytest.mark.parametrize("case", ["root", "intermediate", "other authority", "other address"])
def test_the_api_server_is_checked_as_kubectl_would(monkeypatch, tmp_path, case):
    root = issue("root", AUTHORITY)
    signer = issue("cluster", AUTHORITY, root) if case == "intermediate" else root
    trusted = issue("root", AUTHORITY) if case == "other authority" else signer
    address = ipaddress.ip_address("127.0.0.2" if case == "other address" else "127.0.0.1")
    _, key, certificate = issue(
        "api", x509.SubjectAlternativeName([x509.IPAddress(address)]), signer
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    files = {"ca.crt": trusted[2], "namespace": b"rooms", "server.pem": certificate + private}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    tls, heads = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(tmp_path / "server.pem")
    monkeypatch.setattr(discovery, "ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")

    async def answer(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 14\r\n\r\n"
        writer.write(head + b'{"items":null}')
        writer.close()

    async def find_twice():
        server = await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.sockets[0].getsockname()[1]))
        nodes = discovery.KubernetesNodes("app=rooms")
        nodes._http.timeout = None  # this process may be starved for longer
        try:
            for token in ("first", "rotated"):
                (tmp_path / "token").write_text(token)
                assert await nodes.find() == {}
                assert f"Bearer {token}".encode() in heads[-1]
        finally:
            await nodes.close()
            server.close()

    if case.startswith("other"):
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            asyncio.run(find_twice())
        assert not heads
    else:
        asyncio.run(find_twice())
