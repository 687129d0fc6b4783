"""What Dockerfiles do as root: chroot, setcap, and ping through a raw socket."""

import struct

from support import need
from support.images import busybox_layer, entry, host_files, layout, sh, tar

from sandroom import Image, Room

NET_RAW = struct.pack("5I", 0x2000001, 1 << 13, 0, 0, 0).decode()
STEPS = """FROM with-capabilities
RUN mkdir /jail && cp /bin/busybox /jail && chroot /jail /busybox touch /made
RUN cp /bin/busybox /server && chown app /server && setcap cap_net_bind_service=ep /server
RUN ping -c 1 127.0.0.1
"""


def test_file_capabilities_survive_in_an_image(needs_root_user, tmp_path):
    need("setcap", "getcap")
    headers = {"SCHILY.xattr.security.capability": NET_RAW}
    files = tar(
        entry("ping", "x", uid=500, pax_headers=headers),
        entry("odd", "x", pax_headers=dict.fromkeys(headers, "malformed")),
    )
    tools = tar(*host_files("/usr/sbin/setcap", "/usr/sbin/getcap"))
    base = layout(tmp_path / "oci", busybox_layer(), tools, files)
    Image.from_oci(base).build("with-capabilities")
    try:
        (tmp_path / "build").mkdir()
        (tmp_path / "build/Dockerfile").write_text(STEPS)
        with Room(image=Image.from_dockerfile(tmp_path / "build")) as room:
            found = sh(room, "test -e /jail/made && getcap /ping /odd /server")
            assert found.split() == [
                "/ping",
                "cap_net_raw=ep",
                "/server",
                "cap_net_bind_service=ep",
            ]
    finally:
        Image.remove("with-capabilities")
