"""The host's side of a stack's live binds: their missing sources, and their guards.

Everything here blocks.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from sandroom.api.compose import Project
from sandroom.api.errors import InvalidRequestError, host_file_error
from sandroom.api.settings import Settings
from sandroom.api.specs import Mount
from sandroom.api.volumes import VolumeOptions, find_outer, host_mounts, is_within, outermost
from sandroom.guards import owners
from sandroom.guards.guard import Guard
from sandroom.guards.messages import shown_path
from sandroom.guards.rules import Rules
from sandroom.guards.search_paths import own_code_in


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class LiveBinds(ExitStack):
    """Close it after the stack's rooms, so that the sweep sees all that they wrote."""

    def __init__(self, project: Project, options: VolumeOptions) -> None:
        super().__init__()
        self._project, self._options = project, options
        self.mounts = [m for s in project.services.values() for m in host_mounts(s, options)]
        self._writable = {mount.source for mount in self.mounts if mount.writable}
        self._notes: list[str] = []
        self.guards: list[Mount] = []

    def take_notes(self) -> list[str]:
        """Gives what the user has not been told yet."""
        notes, self._notes[:] = self._notes.copy(), []
        return notes

    def start(self, settings: Settings, undo: ExitStack) -> None:
        """`undo` gets the folders that are made, for a start that fails."""
        try:
            for mount in self.mounts:
                self._make_source(mount.source, undo)
            for folder in filter(os.path.isdir, outermost(self._options.guarded)):
                if writable := [p for p in outermost(self._writable) if is_within(p, folder)]:
                    self._guard(Path(folder), writable, settings)
        except OSError as error:
            raise host_file_error(error) from None
        read_only = [guard.source for guard in self.guards if not guard.writable]
        for source in sorted(self._writable):
            if find_outer(source, read_only):
                self._notes.append(
                    f"The bind of {shown_path(Path(source))} is read-only, since the host runs or "
                    "obeys it. To allow changes, name it in unprotect= or --unprotect."
                )

    def _make_source(self, source: str, undo: ExitStack) -> None:
        if os.path.realpath(source) != source:
            raise InvalidRequestError(f"The mount source {source} passes through a symlink.")
        for folder in (*reversed(Path(source).parents), Path(source)):
            if not os.path.lexists(folder):
                folder.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, folder)

    def _guard(self, root: Path, writable: list[str], settings: Settings) -> None:
        home = os.path.realpath(settings.home)
        for path in writable:
            if is_within(home, path) or is_within(path, home):
                raise InvalidRequestError(
                    f"Through the bind of {path}, a service could change SANDROOM_HOME ({home}).",
                    "Bind another folder, or use copy_binds=True or --copy-binds.",
                )
        allowed = [path for path in self._options.unprotect if is_within(path, str(root))]
        rules = Rules(unprotect=[os.path.relpath(path, root) for path in allowed], show=["."])
        files = [Path(path) for path in self._project.files if not find_outer(path, allowed)]
        guard = self.enter_context(Guard(root, rules, writable=writable, tell=self._notes.append))
        guard.start([*files, *own_code_in(root)])
        self.guards += guard.mounts(pin_folders=True)

    def lend_empty_folders(self, service: str, uid: int) -> None:
        """Gives a service's user the empty folders that it binds, or it could not write there."""
        unusable = [guard.source for guard in self.guards if not guard.writable]
        for mount in host_mounts(self._project.services[service], self._options):
            source = mount.source
            is_guarded = find_outer(source, self._options.guarded)  # so it will be given back
            if mount.writable and is_guarded and not find_outer(source, unusable):
                with suppress(OSError):  # it is a file, or another service has it
                    if not os.listdir(source):
                        owners.lend(source, uid, self._notes.append)
