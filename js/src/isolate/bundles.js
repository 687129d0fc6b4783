// The files of third-party code and data, which a guest asks for when it first needs one.
import names from "../../guest/bundle_names.js";
import { EMPTY } from "../bytes.js";
import { SandroomError } from "../errors.js";
import { platform } from "./platform.js";

const read = new Map();

// The guest chose the name, so only a listed one may become a path or a request.
export function readBundle(name) {
  if (!names.includes(name)) return EMPTY;
  try {
    if (!read.has(name)) read.set(name, platform.bundle(name));
  } catch (error) {
    throw new SandroomError(
      "wall_unavailable",
      `guest/bundles/${name} cannot be loaded: ${error.message}`,
      "Keep the package's guest/ folder beside src/. A browser needs XMLHttpRequest to load it.",
    );
  }
  return read.get(name);
}
