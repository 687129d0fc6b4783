"""The `image` commands, which build, import, list and remove images."""

import os
import re
import sys
from datetime import datetime
from pathlib import Path

import click

from sandroom.api.errors import InvalidRequestError
from sandroom.api.images import ImageInfo
from sandroom.api.limits import Limits
from sandroom.api.specs import Network
from sandroom.api.units import format_size
from sandroom.cli.console import tell
from sandroom.cli.flags import name_and_value
from sandroom.cli.tables import json_flag, print_json, print_table
from sandroom.images.oci import this_architecture
from sandroom.sdk.image.recipe import Image

_LOOKS_LIKE_A_PATH = re.compile(r"^[./~]|\.(?:tar|tgz|gz|xz|bz2|zst|oci)$", re.IGNORECASE)


@click.group()
def image() -> None:
    """Build, import, list and remove images.

    An image is the software that a room starts with. Start a room from one with --image NAME.
    """


def _report(built: ImageInfo, as_json: bool) -> None:
    if as_json:
        print_json(built)
    else:
        click.echo(built.name or built.id)


def _default_name(path: Path) -> str:
    stem = re.sub(r"(?:\.(?:tar|tgz|gz|xz|bz2|oci))+$", "", path.name.lower())
    return re.sub(r"[^a-z0-9._-]+", "-", stem).strip("._-")


@image.command()
@click.argument("context", default=".", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-t",
    "--name",
    metavar="NAME",
    help="Store the image under this name. The default is the name of CONTEXT.",
)
@click.option(
    "-f", "--file", metavar="PATH", help="Read this Dockerfile. The default is CONTEXT/Dockerfile."
)
@click.option("--target", metavar="STAGE", help="Stop after this build stage.")
@click.option(
    "--build-arg",
    "args",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an ARG of the Dockerfile. With no VALUE, use the host's variable.",
)
@click.option(
    "--allow",
    metavar="RULE",
    multiple=True,
    help="Let RUN steps connect to what this rule names, beside the package registries.",
)
@click.option(
    "--rebuild", "--no-cache", is_flag=True, help="Run every step and pull every base image again."
)
@click.option("--wall", metavar="NAME", help="Run each step behind this wall.")
@click.option("--memory", metavar="SIZE", help="Limit each step's memory. The default is 4GiB.")
@click.option(
    "--disk",
    metavar="SIZE",
    help="Limit what each step writes. The default is SANDROOM_MAX_IMAGE_SIZE.",
)
@click.option("--timeout", metavar="TIME", help="Limit each step's time. The default is 1h.")
@json_flag
def build(
    context: Path,
    name: str | None,
    file: str | None,
    target: str | None,
    args: tuple[str, ...],
    allow: tuple[str, ...],
    rebuild: bool,
    wall: str | None,
    as_json: bool,
    **limits: str | None,
) -> None:
    """Build an image from a Dockerfile.

    CONTEXT is the folder that COPY reads from, by default the current one. The image is stored, and
    only its name is printed on stdout.
    """
    folder = context if context.is_dir() else context.parent
    recipe = Image.from_dockerfile(
        file or context,
        context=folder,
        target=target,
        args=dict(name_and_value(text, "--build-arg") for text in args),
        network=Network(allow=allow),
    )
    name = _default_name(folder.resolve()) if name is None else name
    _report(recipe.build(name, rebuild=rebuild, limits=Limits(**limits), wall=wall), as_json)


@image.command("import")
@click.argument("source")
@click.option(
    "-t",
    "--name",
    metavar="NAME",
    help="Store the image under this name. The default is its own, or the file's.",
)
@click.option("--tag", help="Choose this image, if the file holds several.")
@click.option(
    "--username",
    metavar="NAME",
    help="Log in to the registry as this user. The password is read from stdin.",
)
# This flag is implied. It is accepted because Docker's users type it.
@click.option("--password-stdin", is_flag=True, hidden=True)
@json_flag
def import_image(
    source: str,
    name: str | None,
    tag: str | None,
    username: str | None,
    password_stdin: bool,
    as_json: bool,
) -> None:
    """Store an image from a registry or a file.

    SOURCE is a reference such as python:3.12, an OCI layout, or an archive such as `docker save`
    writes. Only the image's name is printed on stdout.
    """
    if os.path.exists(source) or _LOOKS_LIKE_A_PATH.search(source):
        from sandroom.sdk.image.archives import read_image

        path = Path(os.path.abspath(source))
        if name is None:
            name = read_image(path, tag, this_architecture()).name or _default_name(path)
        return _report(Image.from_oci(path, tag=tag).build(name), as_json)
    if tag or (password_stdin and username is None):
        raise InvalidRequestError("A reference holds its own tag, and a password needs --username.")
    password = None
    if username is not None and sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, err=True)
    elif username is not None:
        password = sys.stdin.readline().rstrip("\r\n")
    recipe = Image.from_registry(source, username=username, password=password)
    _report(recipe.build(source if name is None else name, rebuild=True), as_json)


@image.command("ls")
@json_flag
def list_all(as_json: bool) -> None:
    """List the stored images."""
    found = Image.stored()
    if as_json:
        return print_json(found)
    rows = [
        (i.name, i.id, i.base, format_size(i.size), f"{datetime.fromtimestamp(i.created):%F %R}")
        for i in found
    ]
    print_table(("name", "id", "system", "size", "created"), rows)


@image.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove(names: tuple[str, ...]) -> None:
    """Remove images by name or id.

    Rooms and snapshots that were made from them keep working.
    """
    for name in names:
        Image.remove(name)


@image.command()
@json_flag
def prune(as_json: bool) -> None:
    """Free the space that caches take.

    This removes cached build steps and pulls, images with no name, and unused package layers.
    """
    pruned = Image.prune()
    if as_json:
        return print_json(pruned)
    tell(
        f"removed {pruned.steps} cached steps, {pruned.package_layers} package layers, and "
        f"{format_size(pruned.bytes)} of image layers"
    )
