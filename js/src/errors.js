// What Sandroom could not do. The codes are those of sandroom/api/errors.py.

export class SandroomError extends Error {
  constructor(code, message, hint) {
    super(message);
    this.code = code;
    this.hint = hint;
  }
}
SandroomError.prototype.name = "SandroomError";

export class FunctionError extends SandroomError {
  constructor(message, hint = "A host function raised this.") {
    super("function_failed", message, hint);
  }
}
FunctionError.prototype.name = "FunctionError";

export const invalid = (message, hint = "Correct the value and try again.") =>
  new SandroomError("invalid_request", message, hint);

const CHECK_PATH = "Check the path. In a room, a relative one starts at /workspace.";
// errno: [cause, code, hint]
const FILE_ERRORS = {
  E2BIG: ["Too many entries"],
  EACCES: ["Permission denied", "permission_denied"],
  EEXIST: ["File exists", "file_exists"],
  EINVAL: ["Invalid argument"],
  EISDIR: ["Is a directory", "is_a_directory"],
  ELOOP: ["Too many levels of symbolic links"],
  ENAMETOOLONG: ["File name too long"],
  ENOENT: ["No such file or directory", "file_not_found"],
  ENOSPC: ["No space left on device", "disk_full", "Remove some files, or raise limits.disk."],
  ENOTDIR: ["Not a directory", "not_a_directory"],
  ENOTEMPTY: ["Directory not empty"],
  EPERM: ["Operation not permitted", "permission_denied", "An isolate keeps / and /workspace."],
  ETIMEDOUT: ["Timed out"],
};

export function fileError(errno, path, hint) {
  const [cause, code = "file_error", usual = CHECK_PATH] = FILE_ERRORS[errno] ?? [errno];
  const error = new SandroomError(code, `${cause}: '${path}'`, hint ?? usual);
  return Object.assign(error, { errno, path });
}
