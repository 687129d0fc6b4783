"""A certificate authority for inspected connections and clusters. It writes no key to disk."""

import datetime
import functools
import ipaddress
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandroom.linux.libc import memory_file

_PEM = serialization.Encoding.PEM


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


class CertificateAuthority:
    def __init__(self, name: str, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key
        self._name = _name(name)
        signs_certificates = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        self.certificate = self._issue(
            self._name, self._key, [x509.BasicConstraints(True, 0), signs_certificates], []
        )
        self.context_for = functools.lru_cache(maxsize=256)(self._context_for)

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> bytes:
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            self._name,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            (now - datetime.timedelta(days=1)).replace(tzinfo=None),
            (now + datetime.timedelta(days=3650)).replace(tzinfo=None),
        )
        # Python 3.13 and later refuse a certificate without key identifiers.
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def load_certificate(self, context: ssl.SSLContext, host: str) -> None:
        """Loads a new key and certificate, valid only for the context's role: client or server."""
        try:
            name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        key = ec.generate_private_key(ec.SECP256R1())
        serves = context.protocol == ssl.PROTOCOL_TLS_SERVER
        purpose = x509.ExtendedKeyUsage(
            [ExtendedKeyUsageOID.SERVER_AUTH if serves else ExtendedKeyUsageOID.CLIENT_AUTH]
        )
        certificate = self._issue(
            _name("Sandroom"),
            key,
            [x509.BasicConstraints(False, None)],
            [x509.SubjectAlternativeName([name]), purpose],
        )
        private = key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        with memory_file("certificate") as file:  # ssl wants a path
            file.write(certificate + private)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")

    def _context_for(self, host: str) -> ssl.SSLContext:
        """Makes a server context for `host`, which refuses a handshake for any other name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.load_certificate(context, host)
        context.set_alpn_protocols(["http/1.1"])
        context.sni_callback = lambda _, asked, __: (
            None
            if asked is None or asked.lower().removesuffix(".") == host
            else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        )
        return context


@functools.cache
def authority() -> CertificateAuthority:
    """Returns the proxy's authority, which lasts as long as this process."""
    name = f"Sandroom proxy {os.urandom(4).hex()}"
    return CertificateAuthority(name, ec.generate_private_key(ec.SECP256R1()))
