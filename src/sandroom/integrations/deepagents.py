"""A sandbox backend for deepagents: `create_deep_agent(backend=RoomBackend(room))`."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from sandroom.api.errors import FileError, InvalidRequestError
from sandroom.integrations.common import merge_stderr, with_notes
from sandroom.sdk.handles.room import Room

_ERRORS: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    InvalidRequestError: "invalid_path",
}


def _code(error: FileError | InvalidRequestError) -> str:
    return next((code for kind, code in _ERRORS.items() if isinstance(error, kind)), error.message)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidRequestError("deepagents takes only absolute paths.")
    return path


class RoomBackend(BaseSandbox):
    """Keeps the agent's files and commands in a room, which the caller has to close."""

    def __init__(self, room: Room) -> None:
        if not isinstance(room, Room):
            raise InvalidRequestError("RoomBackend takes a Room.", "It serves async agents too.")
        self.room = room

    @property
    def id(self) -> str:
        return self.room.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Runs a shell command.

        With no `timeout` the room's limit applies, and 0 means no limit.
        """
        try:
            result = self.room.exec(
                merge_stderr(command), timeout="unlimited" if timeout == 0 else timeout
            )
        except InvalidRequestError as error:  # the model made the mistake, so it gets the message
            return ExecuteResponse(str(error), exit_code=126)
        output = with_notes(result.stdout + result.stderr, result)
        if result.stopped_by == "timeout":
            output += "\nThe command was stopped at its timeout limit."
        code = 124 if result.stopped_by == "timeout" else result.exit_code
        return ExecuteResponse(output, exit_code=code, truncated=result.truncated)

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self.room.write_file(_absolute(path), content)
        except (FileError, InvalidRequestError) as error:
            return FileUploadResponse(path, error=_code(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self.room.read_file(_absolute(path)))
        except (FileError, InvalidRequestError) as error:
            return FileDownloadResponse(path, error=_code(error))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]
