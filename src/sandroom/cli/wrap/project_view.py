"""What a wrapped command sees of the host: the project, its repository and the user's toolchain."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandroom.api.settings import Settings
from sandroom.api.specs import WORKSPACE, Mount
from sandroom.cli.console import tell
from sandroom.cli.guards.mounts import GuardedMounts
from sandroom.cli.guards.path_rules import tell_paths
from sandroom.cli.wrap.home import INSTALLS, prepare_home, tell_lost_installs
from sandroom.cli.wrap.outer_repository import outer_repository
from sandroom.cli.wrap.persistence import Persistence
from sandroom.cli.wrap.toolchain import Toolchain
from sandroom.images.host_root import HOME, PATH
from sandroom.images.interpreter import VENV, find_interpreter
from sandroom.sdk.handles.room import Room
from sandroom.sdk.policy import Policy

_OTHER_HOME = "/tmp/sandroom-home"


class ProjectView:
    """Works out a wrapped command's mounts and variables.

    `environ` is the user's environment, as it was before wrap stopped trusting the project.
    """

    def __init__(
        self, root: Path, policy: Policy, guarded: GuardedMounts, environ: Mapping[str, str]
    ) -> None:
        self._root, self._policy, self._guarded, self._environ = root, policy, guarded, environ
        self._outer = outer_repository(root, policy.hide)
        self.folders = [root, *self._outer.git_folders]
        options, self._settings = policy.options, Settings.from_environment()
        self._is_hosts_system = not (options.get("image") or options.get("snapshot"))
        self._toolchain = Toolchain(root, [Path(self._settings.home), *policy.secret_files])
        self._search_path = [entry for entry in os.get_exec_path(environ) if os.path.isabs(entry)]
        self._tools: list[Mount] = []
        self._broken_venvs: list[Path] = []

    def mount(self, installation: Sequence[Path], program: str, *, reviewed: bool) -> None:
        """Puts all the mounts and variables into the policy."""
        guarded, outer = self._guarded, self._outer
        writable = [Mount(path, str(path), not reviewed, reviewed) for path in self.folders]
        guarded.add(writable)
        guards = [guarded.guard(mount, installation, self.folders) for mount in writable]
        guarded.guard_stated()
        for name in self._policy.discard:
            guarded.discard_changes(self._root / name)
        environments = [self._root / ".venv", *guards[0].found.virtual_environments]
        if self._is_hosts_system:
            self._add_toolchain(environments, program)
        if outer.work_tree:
            self._add_work_tree(outer.work_tree)
        self._protect_broken_venvs(environments)
        self._persistence = guarded.enter_context(
            Persistence(self._root, self._policy, reviewed=reviewed)
        )
        self._persistence.open()
        guarded.add(self._persistence.mounts)
        self._set_variables()
        guarded.apply(configure_git=True)

    def _add_toolchain(self, environments: list[Path], program: str) -> None:
        toolchain, masks = self._toolchain, self._guarded.masks
        active = [self._environ.get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
        active = [folder for folder in active if os.path.isabs(folder)]
        toolchain.add_path([*self._search_path, *(f"{folder}/bin" for folder in active)])
        if os.path.isabs(program):
            toolchain.add_program(Path(program))
        for folder in (*environments, *map(Path, active)):
            toolchain.add_environment(folder)
        toolchain.add_settings(self._environ, self._root)
        self._tools = toolchain.mounts()
        # Every room has Sandroom's own Python, with the user's packages hidden. These undo that.
        packages = filter(toolchain.shows, find_interpreter(self._settings.python).hidden)
        self._tools += [Mount(p, str(p)) for p in packages if not p.is_relative_to(self._root)]
        self._guarded.add(mount for mount in self._tools if not self._is_linked_in_tree(mount))
        for path in toolchain.hidden():
            masks.cover(path)

    def _is_linked_in_tree(self, mount: Mount) -> bool:
        """Whether the target is a symlink in the work tree. Nothing can be mounted on one."""
        top = self._outer.work_tree
        return top in Path(mount.target).parents and os.path.realpath(mount.target) != mount.target

    def _add_work_tree(self, top: Path) -> None:
        """Shows the rest of the work tree read-only, with its untracked and env files hidden."""
        masks, outer = self._guarded.masks, self._outer
        shown = {*self._policy.show, *(mount.target for mount in self._tools)}
        named = [path for path in map(Path, self._policy.hide) if top in path.parents]
        named = [path for path in named if path.exists() and not path.is_relative_to(self._root)]
        self._guarded.add([Mount(top, str(top))])
        for path in outer.untracked:
            if str(path) not in shown:
                masks.cover(path)
        masks.ignore(str(path.relative_to(top)) for path in outer.untracked)
        for path in (*outer.env_files, *named):
            if str(path) not in shown:
                masks.hide(path.resolve())

    def _protect_broken_venvs(self, environments: list[Path]) -> None:
        """Keeps a venv read-only if the room lacks its Python, or uv and Poetry would delete it."""
        for folder in dict.fromkeys(environments):
            python = folder / "bin/python"
            is_reached = self._is_hosts_system and self._toolchain.reaches(python)
            is_real = folder.resolve() == folder and folder != self._root
            if is_real and os.path.exists(python) and not is_reached:
                self._broken_venvs += self._guarded.keep_read_only(folder)

    def _set_variables(self) -> None:
        options = self._policy.options
        stated = [
            mount.target for mount in options.get("mounts") or () if mount.source == mount.target
        ]

        def is_shown(entry: str) -> bool:
            if any(map(Path(entry).is_relative_to, (str(self._root), *stated))):
                return True
            return self._is_hosts_system and self._toolchain.shows(Path(entry))

        first = [f"{VENV}/bin"] if options.get("packages") else []
        entries = [*first, *filter(is_shown, self._search_path)]
        env = dict(self._toolchain.env)
        env["UV_LINK_MODE"] = "copy"  # the room's cache is on another file system
        env["npm_config_update_notifier"] = "false"  # or each npm command would show as a denial
        if self._is_hosts_system:
            env |= self._home_variables(entries)
        elif entries and "PATH" not in (options.get("env") or {}):  # only the room knows the rest
            self._policy.setup.insert(0, f'PATH={shlex.quote(":".join(entries))}:"$PATH"')
        if first:
            env["VIRTUAL_ENV"] = VENV
        options["env"] = env | dict(options.get("env") or {})

    def _home_variables(self, search_path: list[str]) -> dict[str, str]:
        # A user who is named as the room's user has tools where the room's own home folder is.
        is_taken = any(Path(HOME) in Path(mount.target).parents for mount in self._tools)
        home = _OTHER_HOME if is_taken else HOME
        installs = f"{home}/{INSTALLS}"
        entries = [*search_path, *PATH.replace(HOME, home).split(":"), f"{installs}/bin"]
        return {
            "HOME": home,
            "PATH": ":".join(dict.fromkeys(entries)),
            "npm_config_prefix": installs,
            "CARGO_INSTALL_ROOT": installs,
        }

    def argv(self, command: Sequence[str]) -> list[str]:
        """Unsets the room's own VIRTUAL_ENV, or tools would install there and not into .venv."""
        if setup := self._policy.setup:
            command = ["/bin/sh", "-ec", "\n".join([*setup, 'exec "$@"']), "setup", *command]
        is_stated = "VIRTUAL_ENV" in (self._policy.options.get("env") or {})
        if is_stated or not self._is_hosts_system or "=" in command[0]:
            return list(command)
        return ["/usr/bin/env", "-u", "VIRTUAL_ENV", "--", *command]

    def prepare_home(self, room: Room) -> None:
        prepare_home(room, self._persistence, self._toolchain.home_links())

    def tell_lost_installs(self, room: Room) -> None:
        def is_hosts(path: Path) -> bool:
            return self._is_hosts_system and self._toolchain.shows(path) and os.path.exists(path)

        tell_lost_installs(room, is_hosts)

    def lock_parent_folders(self, room: Room) -> None:
        """Makes a write beside the project fail, or `mv file ..` would lose the file with the room.

        The folders above the project are the room's own. With a range of ids, its root owns them.
        With one id, the command's user does.
        """
        if room.enforced.root_user:
            return
        # Below a mount point are the host's folders, whose modes are not ours to change.
        mount_points = {Path(mount.target) for mount in self._policy.options.get("mounts") or ()}
        parents = {parent for folder in self.folders for parent in folder.parents}
        locked = [
            str(parent)
            for parent in parents - {Path(HOME), Path(WORKSPACE)}
            if mount_points.isdisjoint((parent, *parent.parents))
            # An image's programs may need to write in / or /var.
            and (self._is_hosts_system or len(parent.parts) > 2)
        ]
        if locked:
            unless_sticky = ["-maxdepth", "0", "-type", "d", "!", "-perm", "-1000"]  # as /tmp is
            room.exec(["find", *locked, *unless_sticky, "-exec", "chmod", "a-w", "{}", "+"])

    def report(self, *, failed: bool, is_git: bool) -> None:
        if self._outer.refusal and (failed or is_git):
            tell(self._outer.refusal)
        if (top := self._outer.work_tree) and failed:
            flag = f"--project {shlex.quote(str(top))}"
            tell(f"outside the project, only tracked files show, read-only; to open it all: {flag}")
        what = "kept read-only, since the room lacks its Python:"
        tell_paths(what, self._broken_venvs, "to allow changes", "--unprotect")
        self._guarded.report(failed=failed)
