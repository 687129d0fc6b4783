"""The steps that install packages. The tools are the image's own, or mounted for the step."""

import asyncio
import importlib.util
import platform
import posixpath
import re
from pathlib import Path

from msgspec.structs import replace

from sandroom import images
from sandroom.api.errors import ImageError, UnsupportedError
from sandroom.api.images import FILES, Apt, Conda, Contents, CopyTarget, Npm, Pip
from sandroom.api.specs import Mount, Network, private_mount
from sandroom.images import host_root
from sandroom.images.apt_layer import why_no_apt
from sandroom.images.interpreter import VENV
from sandroom.linux.host import SYSTEM_PATH
from sandroom.network.conda_settings import conda_forge_url
from sandroom.network.registries import Registries
from sandroom.network.tool_settings import conda_forge_client
from sandroom.rooms.packages import UV_FLAGS, index_flags
from sandroom.rooms.provision import SCRATCH
from sandroom.rooms.users import DEFAULT_USER, User, range_hint
from sandroom.workloads.builds import copying
from sandroom.workloads.builds.build_container import (
    SCRATCH_ENV,
    BuildContainer,
    Job,
    build_container,
)
from sandroom.workloads.builds.registries import known_registries, open_network

CONDA, NPM = "/opt/conda", "/opt/npm"
_WITHOUT_APT = 'Start from Image.from_registry("debian:13"), or use .conda() in place of .apt().'
_REGISTRIES = Network(registries=True)
_DESCRIBE_PYTHON = "import os, sys; print(os.stat(sys.prefix).st_uid, sys.executable)"
_LOADERS = {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}
_APT = f"""set -e
mkdir -p {SCRATCH}/lists/partial {SCRATCH}/cache/archives/partial
apt="apt-get -q -o Dir::State::Lists={SCRATCH}/lists -o Dir::Cache={SCRATCH}/cache"
$apt update -o Acquire::Languages=none || echo "Going on without the sources that failed."
$apt install -y --no-install-recommends -o Dpkg::Use-Pty=0 -- "$@"
"""
_NPM_SHIM = f"""#!/bin/sh
# Outside a project, npm would take / for one, because of /node_modules.
npm=$(IFS=:; for folder in $PATH; do
    [ "$folder" != {NPM}/shim ] && [ -x "$folder/npm" ] && echo "$folder/npm" && break
done)
case " $* " in
*" -g "* | *" --global"* | *" --prefix"*) ;;
*" install "* | *" i "* | *" add "*) [ "$("$npm" prefix)" != / ] || mkdir -p node_modules ;;
esac
exec "$npm" "$@"
"""


def search_path(contents: Contents) -> str:
    return contents.config.env.get("PATH", host_root.PATH if contents.base is None else SYSTEM_PATH)


def _with_programs(contents: Contents, folders: str, **env: str) -> Contents:
    path = search_path(contents)
    env["PATH"] = path if f":{folders}:" in f":{path}:" else f"{folders}:{path}"
    return replace(contents, config=replace(contents.config, env=contents.config.env | env))


def _installer(container: BuildContainer) -> User:
    """Returns who installs. On the host's system, the room's user may then change the files."""
    return DEFAULT_USER if container.contents.base is None else container.administrator


def _module_mount(name: str) -> Mount:
    found = importlib.util.find_spec(name)
    assert found and found.origin, "it is a dependency"
    return private_mount(Path(found.origin).parent, name)


async def pip(job: Job, contents: Contents, step: Pip) -> Contents:
    from uv import find_uv_bin

    uv, pip_mount = private_mount(find_uv_bin(), "uv"), _module_mount("pip")
    mounts = [uv, pip_mount]

    def mount_folder(path: str) -> str:
        mounts.append(private_mount(path, f"index-{len(mounts)}"))
        return mounts[-1].target

    registries = await known_registries()
    registries.require("pip")
    flags = index_flags(job.settings, registries, mount_folder)
    flags += ["--requirement", step.requirements] if step.requirements else []
    async with build_container(job, contents, mounts) as container:
        found = re.fullmatch(
            r"(\d{1,5}) (/.*)", await container.try_run("python3", "-Ic", _DESCRIBE_PYTHON) or ""
        )
        if not found:
            raise ImageError("The image has no python3 on its PATH.", 'Add .conda("python") first.')
        user, python = await container.user(found[1]), found[2]
        if step.upload:
            await copying.unpack_upload(container, step.upload, FILES, None, found[1], None)
        if await container.try_run(uv.target, "--version"):
            argv = [uv.target, "pip", "install", *UV_FLAGS, "--compile-bytecode"]
            argv += ["--python", python]
        else:  # uv needs glibc
            argv = [python, pip_mount.target, "install", "--no-input", "--progress-bar", "off"]
            argv += ["--root-user-action", "ignore", "--no-warn-script-location"]
            flags = ["--index-url" if flag == "--default-index" else flag for flag in flags]
        registries.use_uv_as_pip()
        await open_network(container, _REGISTRIES, registries)
        env = {**SCRATCH_ENV, "PIP_BREAK_SYSTEM_PACKAGES": "1", "UV_BREAK_SYSTEM_PACKAGES": "1"}
        env["UV_CACHE_DIR"] = env["PIP_CACHE_DIR"] = f"{SCRATCH}/cache"
        await container.run([*argv, *flags, "--", *step.packages], user, cwd=SCRATCH, env=env)
        return await container.result()


async def npm(job: Job, contents: Contents, step: Npm) -> Contents:
    async with build_container(job, contents) as container:
        if not await container.try_run("npm", "--version"):
            raise ImageError("The image has no npm on its PATH.", 'Add .conda("nodejs") first.')
        (await known_registries()).require("npm")
        await open_network(container, _REGISTRIES)
        user = _installer(container)
        await container.make_folder(NPM, user)
        # Not --global, which would give each package its own copy of a peer that they share.
        argv = ["npm", "install", "--prefix", NPM, "--no-audit", "--no-fund", "--no-progress"]
        argv += ["--no-update-notifier", "--cache", f"{SCRATCH}/cache", "--", *step.packages]
        await container.run(argv, user, cwd=NPM, env=SCRATCH_ENV)
        # Node looks in every folder above a script. NODE_PATH would not serve `import`.
        for link, target in (
            (f"{NPM}/bin", "node_modules/.bin"),
            ("/node_modules", f"{NPM}/node_modules"),
        ):
            if not await container.exists(link):
                await container.call("link", link, target)
        await container.call("write", f"{NPM}/shim/npm", 0, 0o755, stdin=_NPM_SHIM.encode())
        return _with_programs(await container.result(), f"{NPM}/shim:{NPM}/bin")


async def _glibc_version(container: BuildContainer) -> str:
    for argv in (("getconf", "GNU_LIBC_VERSION"), (_LOADERS[platform.machine()], "--version")):
        if found := re.search(r"(?:glibc|version) (2\.\d+)", await container.try_run(*argv) or ""):
            return found[1]
    raise ImageError(
        "conda-forge's programs need glibc, and the image has none.",
        "Start from the host's system, or from one such as Debian.",
    )


async def _install_conda(
    container: BuildContainer, step: Conda, tools: str, env: dict[str, str]
) -> None:
    registries = Registries(client=await asyncio.to_thread(conda_forge_client))
    registries.allow_url(await asyncio.to_thread(conda_forge_url), only_below=True)
    await open_network(container, _REGISTRIES, registries)
    await container.make_folder(CONDA, DEFAULT_USER)
    argv = [f"{VENV}/bin/python", f"{tools}/conda_install.py", "--in-image", CONDA, *step.packages]
    await container.run(argv, DEFAULT_USER, cwd=SCRATCH, env=SCRATCH_ENV | env)


async def conda(job: Job, contents: Contents, step: Conda) -> Contents:
    script = private_mount(
        Path(images.__file__).parent / "tools/conda_install.py", "conda_install.py"
    )
    mounts, tools = [script, _module_mount("rattler")], posixpath.dirname(script.target)
    if contents.base is None:
        async with build_container(job, contents, mounts) as container:
            await _install_conda(container, step, tools, {})
            return _with_programs(await container.result(), f"{CONDA}/bin", CONDA_PREFIX=CONDA)
    # The installer needs the host's Python, so the folder goes to a room of the host's and back.
    async with (
        build_container(job, contents) as container,
        build_container(job, Contents(), mounts) as helper,
    ):
        glibc = await _glibc_version(container)
        if await container.exists(CONDA):
            await copying.copy_between(
                container, [CONDA], helper, CopyTarget(target=CONDA, owner="")
            )
            await container.call("remove", CONDA, 1)
        await _install_conda(helper, step, tools, {"CONDA_OVERRIDE_GLIBC": glibc})
        await copying.copy_between(helper, [CONDA], container, CopyTarget(target=CONDA, owner="0"))
        return _with_programs(await container.result(), f"{CONDA}/bin", CONDA_PREFIX=CONDA)


async def apt(job: Job, contents: Contents, step: Apt) -> Contents:
    if contents.base is None and (cause := await asyncio.to_thread(why_no_apt)):
        raise UnsupportedError(f"apt cannot install on the host's system. {cause}", _WITHOUT_APT)
    async with build_container(job, contents, may_change_usr=True) as container:
        if not container.room.enforced.root_user:
            raise UnsupportedError(
                "apt needs a range of ids, and this account has none.",
                f"{range_hint()}\nOr use .conda().",
            )
        if not await container.try_run("apt-get", "--version"):
            raise UnsupportedError("This system has no apt.", _WITHOUT_APT)
        if contents.base is None:
            (await known_registries()).require("apt")
        await open_network(container, _REGISTRIES)
        argv = ["/bin/sh", "-c", _APT, "apt", *step.packages]
        await container.run(
            argv, container.administrator, env={"DEBIAN_FRONTEND": "noninteractive"}
        )
        return await container.result()
