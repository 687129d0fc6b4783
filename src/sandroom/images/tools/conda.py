"""Installs a package from conda-forge on the host."""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from sandroom.api.errors import PackageError

INSTALLER = Path(__file__).with_name("conda_install.py")


def _run_installer(prefix: Path, spec: str) -> subprocess.CompletedProcess[str]:
    """rattler reads only variables, so it gets the host's proxy and authorities in those."""
    from sandroom.network.conda_settings import conda_forge_url
    from sandroom.network.tool_settings import conda_forge_client
    from sandroom.network.trust import host_trust
    from sandroom.network.upstream_adapter import http_proxy_for

    client = conda_forge_client()
    env = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    if proxy := http_proxy_for(conda_forge_url(), client.proxies):
        env["HTTPS_PROXY"] = proxy
    with tempfile.NamedTemporaryFile(buffering=0) as bundle:
        if bundle.write(host_trust().bundle + client.authorities):
            env["SSL_CERT_FILE"] = bundle.name
        command = [sys.executable, "-P", str(INSTALLER), str(prefix), spec]
        return subprocess.run(command, capture_output=True, text=True, env=env)


async def install(prefix: Path, spec: str) -> str | None:
    """Returns the end of the installer's error output if it fails, and otherwise None.

    The installer is a process of its own, so that rattler's threads and memory leave with it.
    """
    try:
        done = await asyncio.to_thread(_run_installer, prefix, spec)
    except (OSError, PackageError) as error:
        return str(error)
    return done.stderr.strip()[-500:] if done.returncode else None
