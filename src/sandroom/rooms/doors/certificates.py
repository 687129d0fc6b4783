"""Makes a room's programs trust the proxy's certificate authority, and those of the host."""

from contextlib import suppress

from sandroom.api.errors import FileError
from sandroom.api.specs import PRIVATE_FOLDER
from sandroom.linux.host import CA_BUNDLES
from sandroom.network import java_trust
from sandroom.network.authority import authority
from sandroom.rooms.doors.injected_files import inject
from sandroom.rooms.features import image_files
from sandroom.rooms.linux_room import LinuxRoom

_END_OF_OURS = b"\n# The image's own certificates follow.\n"
_PRIVATE_BUNDLE, _APT_CONFIG = f"{PRIVATE_FOLDER}/ca.pem", f"{PRIVATE_FOLDER}/apt.conf"
_JAVA_STORE = "/etc/ssl/certs/java/cacerts"  # that of Debian's and Alpine's Java
_JAVA_FLAG = f"-Djavax.net.ssl.trustStore={_JAVA_STORE}"
_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
)


async def install(room: LinuxRoom, host_bundle: bytes) -> dict[str, str]:
    """Writes the room's bundle, and returns the variables that point programs to it.

    In an image, or a room that can run apt, that is a private copy, since installing
    ca-certificates rewrites the usual one.
    """
    bundle = authority().certificate + host_bundle
    if not (room.config.own_system or room.config.system_layer):
        await inject(room, {CA_BUNDLES[0]: bundle})
        return dict.fromkeys(_VARIABLES, CA_BUNDLES[0])
    paths = CA_BUNDLES[:2] if room.config.own_system else CA_BUNDLES[:1]  # Debian's and Fedora's
    found = {path: data for path in paths if (data := await image_files.read(room, path))}
    if found:
        own = next(iter(found.values())).rpartition(_END_OF_OURS)[2]  # an earlier instance's goes
        # The host's system has the host's bundle, which need not be there twice.
        is_repeat = not room.config.own_system and own == host_bundle
        bundle += _END_OF_OURS + (b"" if is_repeat else own)
    apt_config = f'Acquire::https::CaInfo "{_PRIVATE_BUNDLE}";\n'.encode()
    files = dict.fromkeys((CA_BUNDLES[0], *found, _PRIVATE_BUNDLE), bundle)
    files[_APT_CONFIG] = apt_config
    await inject(room, files, optional=CA_BUNDLES)  # an image can have anything there
    return {**dict.fromkeys(_VARIABLES, _PRIVATE_BUNDLE), "APT_CONFIG": _APT_CONFIG}


async def install_for_java(room: LinuxRoom, host_bundle: bytes, *, for_maven: bool) -> None:
    """Adds the proxy's authority to Java's own store, since Java reads no PEM bundle."""
    existing = await image_files.read(room, _JAVA_STORE) if room.config.trees else b""
    names_java = room.config.own_system and "JAVA_HOME" in room.env
    # A Java that is installed in an image later adds the image's own certificates.
    is_only_store = names_java or for_maven or not room.config.own_system
    bundle = host_bundle if is_only_store else b""
    store = java_trust.key_store(authority().certificate, bundle, existing)
    with suppress(FileError):  # an image can have anything there
        await inject(room, {_JAVA_STORE: store})
        # Java mentions this variable on stderr, so only one with a store elsewhere gets it.
        options = room.env.get("JAVA_TOOL_OPTIONS", "")
        if names_java and not (java_trust.is_a_distributions(existing) or _JAVA_FLAG in options):
            room.env["JAVA_TOOL_OPTIONS"] = f"{_JAVA_FLAG} {options}".strip()
