// What the handles share.

// The method that `await using` calls. Compilers use the second name if the first is missing.
export const asyncDispose = Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose");

// Closing is no error for a room that closed so long ago that the server has forgotten it.
export function ignoreNotFound(error) {
  if (error.code !== "not_found") throw error;
}
