"""Opens the mirrors and repositories that the host's Maven is set up for. It runs no program.

The room gets a settings file with only those, since the host's holds other passwords too.
"""

import os
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from sandroom.api.diagnostics import logger
from sandroom.network.registries import CONFIG_FOLDER, MAVENRC, URL, Registries

_SETTINGS = f"{CONFIG_FOLDER}/maven/settings.xml"
_SUPER_POM = "org/apache/maven/model/pom-4.0.0.xml"
_REPOSITORIES = {"repositories": "repository", "pluginRepositories": "pluginRepository"}
# As secrets, their values would be masked in downloads, and refused in snapshots.
_PLAIN_HEADERS = ("accept", "accept-encoding", "cache-control", "content-type", "user-agent")
# Every mvn script reads /etc/mavenrc. A JDK may have a trust store of its own, without our CA.
_TRUST = """store=/etc/ssl/certs/java/cacerts
[ ! -f $store ] || MAVEN_OPTS="-Djavax.net.ssl.trustStore=$store $MAVEN_OPTS"
"""
# The user's own settings in the room still come first, and so does an earlier -gs.
_USE_SETTINGS = f'set -- "$@" -gs {_SETTINGS}\n'


def _parse(data: bytes) -> Element:
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # its namespace varies with the version
    return root


def _text(element: Element, name: str, properties: Mapping[str, str] = {}) -> str:
    """Returns a child's text, with ${env.NAME} and the properties filled in."""
    values = {f"env.{key}": text for key, text in os.environ.items()} | dict(properties)
    text = element.findtext(name, "").strip()
    return re.sub(r"\$\{(.+?)\}", lambda used: values.get(used[1], used[0]), text)


def _copy(source: Element, parent: Element, names: str, **texts: str) -> Element:
    """Adds an element like `source`, with only the named children and the texts."""
    copy = SubElement(parent, source.tag)
    copy.extend(child for child in source if child.tag in names.split())
    for name, text in texts.items():
        SubElement(copy, name).text = text
    return copy


def _merged(files: list[Element], path: str) -> Iterator[Element]:
    """Yields the user's entries, and then those of the installation that have other ids."""
    seen: set[str] = set()
    for file in files:
        entries = [entry for entry in file.findall(path) if _text(entry, "id") not in seen]
        seen.update(_text(entry, "id") for entry in entries)
        yield from entries


def _installation() -> Path | None:
    if program := shutil.which("mvn"):
        return Path(program).resolve().parent.parent
    return Path(os.environ["MAVEN_HOME"]) if os.environ.get("MAVEN_HOME") else None


def _central(installation: Path) -> str:
    """Reads the default repository from the POM that every project inherits."""
    for jar in installation.glob("lib/maven-model-builder*.jar"):
        try:
            with zipfile.ZipFile(jar) as archive:
                return _text(_parse(archive.read(_SUPER_POM)), "repositories/repository/url")
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError from error
    return ""


class _RoomSettings:
    """Builds the room's settings.xml, and opens what it names."""

    def __init__(self, found: Registries, files: list[Element]) -> None:
        self.root = Element("settings")
        self.urls: list[tuple[str, str]] = []  # the id and URL of all that is open
        self._found = found
        self._files = files
        self._mirrored: list[list[str]] = []

    def _allow(self, id: str, url: str) -> str:
        self.urls.append((id, url))
        return self._found.allow_url(url)

    def is_mirrored(self, id: str) -> bool:
        patterns = {id, "*", "external:*"}
        return any(f"!{id}" not in each and patterns & set(each) for each in self._mirrored)

    def add_mirrors(self) -> None:
        mirrors = SubElement(self.root, "mirrors")
        for mirror in _merged(self._files, "mirrors/mirror"):
            url = _text(mirror, "url")
            if not URL.match(url):
                continue
            if _text(mirror, "blocked") == "true":
                url = "http://0.0.0.0/"
            else:
                url = self._allow(_text(mirror, "id"), url)
            self._mirrored.append(_text(mirror, "mirrorOf").replace(" ", "").split(","))
            _copy(mirror, mirrors, "id mirrorOf layout mirrorOfLayouts blocked", url=url)

    def add_profiles(self) -> None:
        profiles, active = SubElement(self.root, "profiles"), Element("activeProfiles")
        for profile in _merged(self._files, "profiles/profile"):
            copy = _copy(profile, profiles, "id activation")
            properties = {each.tag: each.text or "" for each in profile.findall("properties/*")}
            for plural, singular in _REPOSITORIES.items():
                repositories = SubElement(copy, plural)
                for repository in profile.findall(f"{plural}/{singular}"):
                    id, url = _text(repository, "id"), _text(repository, "url", properties)
                    if not URL.match(url):
                        continue
                    if self.is_mirrored(id):
                        url = re.sub(r"//[^/]*@", "//", url)  # Maven never goes there
                    else:
                        url = self._allow(id, url)
                    _copy(repository, repositories, "id layout releases snapshots", url=url)
        for file in self._files:
            active.extend(file.findall("activeProfiles/activeProfile"))
        self.root.append(active)

    def add_logins(self) -> None:
        """Adds the servers whose ids are those of open URLs. Others are for publishing."""
        servers = SubElement(self.root, "servers")
        for server in _merged(self._files, "servers/server"):
            if not (urls := [url for id, url in self.urls if id == _text(server, "id")]):
                continue
            user, password = _text(server, "username"), _text(server, "password")
            login = {}
            if re.search(r"(?<!\\)\{.+\}", password):
                logger.warning("Rooms get no Maven login whose password is encrypted or unset.")
            elif user and password:
                login["username"] = self._found.add_user_name(user, *urls)
                login["password"] = self._found.add_login(password, *urls)
            copy = _copy(server, servers, "id", **login)
            if sent := server.findall("configuration/httpHeaders/*"):
                headers = SubElement(SubElement(copy, "configuration"), "httpHeaders")
                for header in sent:
                    value = _text(header, "value")
                    if _text(header, "name").lower() not in _PLAIN_HEADERS:
                        value = self._found.add_login(value, *urls)
                    _copy(header, headers, "name", value=value)

    def text(self) -> str:
        text = ElementTree.tostring(self.root, encoding="unicode")
        for marker in self._found.secrets:  # the door looks for them as they are
            text = text.replace(f"&lt;{marker[1:-1]}&gt;", marker)
        return text


def add_maven(found: Registries) -> None:
    installation = _installation()
    paths = [Path.home() / ".m2/settings.xml"]
    paths += [installation / "conf/settings.xml"] if installation else []
    files = [_parse(path.read_bytes()) for path in paths if os.access(path, os.R_OK)]
    settings = _RoomSettings(found, files)
    settings.add_mirrors()
    settings.add_profiles()
    settings.add_logins()
    is_replaced = settings.is_mirrored("central") or "central" in dict(settings.urls)
    if installation and not is_replaced and (central := _central(installation)):
        found.allow_url(central, is_default=True)
    if settings.urls:
        found.config_files[_SETTINGS] = settings.text()
    if found.rules:
        found.config_files[MAVENRC] = _TRUST + (_USE_SETTINGS if settings.urls else "")
