// Reads `modules` from the host's files, under Node, with the npm packages that they depend on.
// sandroom/api/module_files.py does the same, and explains the rules.
import { readdirSync, readFileSync, realpathSync, statSync } from "node:fs";
import { basename, dirname, extname, join, relative, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { fileError, invalid } from "../errors.js";

const MAX_SIZE = 256 << 20;
const JAVASCRIPT = /.\.([mc]?js|json)$/;
const TYPESCRIPT = /.(?<!\.d)\.[mc]?ts$/;
const PACKAGE_NAME = /^(@[\w~-][\w.~-]{0,200}\/)?[\w~-][\w.~-]{0,200}$/;
const DEPENDENCIES = ["dependencies", "optionalDependencies", "peerDependencies"];
const STORE = "node_modules";
const [STRICT, LENIENT] = [true, false].map((fatal) => new TextDecoder("utf-8", { fatal }));

// The path, and each folder above it.
function upFrom(path) {
  return dirname(path) === path ? [path] : [path, ...upFrom(dirname(path))];
}

const storesAbove = (path) => upFrom(path).filter((folder) => basename(folder) === STORE);

function isFile(path) {
  try {
    return statSync(path).isFile();
  } catch {
    return false;
  }
}

function dependencyNames(manifest) {
  try {
    const fields = JSON.parse(manifest);
    const names = DEPENDENCIES.flatMap((key) => Object.keys(fields[key] ?? {}));
    return [...new Set(names)].filter((name) => PACKAGE_NAME.test(name)).sort();
  } catch {
    return []; // the guest reports it, if the package is imported
  }
}

// Finds a dependency as Node does, unless that leads anywhere but to an installed package.
function installed(name, { folder, stores }) {
  const places = upFrom(folder).map((above) => join(above, STORE, name));
  const place = places.find((path) => isFile(join(path, "package.json")));
  if (!place) return undefined;
  const [found, ...above] = upFrom(realpathSync(place));
  const holder = basename(above[0] ?? "").startsWith("@") ? above[1] : above[0];
  const isInside = above.some((path) => stores.includes(path)) && basename(holder) === STORE;
  return isInside ? found : undefined;
}

class Reader {
  sources = new Map();
  #size = 0;
  #prefixes = new Map(); // of the folders that have been read

  // Gives false if the file is not UTF-8.
  #read(name, file, decoder) {
    this.#size += statSync(file).size;
    if (this.#size > MAX_SIZE) throw invalid("The modules are larger than 256 MiB.");
    const data = readFileSync(file);
    try {
      this.sources.set(name, decoder.decode(data).replace(/\r\n?/g, "\n")); // as Python does
      return true;
    } catch {
      return false;
    }
  }

  readFile(name, file, decoder = STRICT) {
    if (!this.#read(name, file, decoder)) throw invalid(`${file} is not UTF-8.`, "Save it as UTF-8.");
  }

  // A symlink is left out, not followed.
  #readBelow(prefix, folder, isInstalled) {
    for (const entry of readdirSync(folder, { withFileTypes: true })) {
      const [name, path] = [prefix + entry.name, join(folder, entry.name)];
      if (entry.isDirectory()) {
        this.#readBelow(`${name}/`, path, isInstalled || entry.name === STORE);
      } else if (entry.isFile() && JAVASCRIPT.test(entry.name)) {
        this.readFile(name, path, isInstalled ? LENIENT : STRICT);
      } else if (entry.isFile() && TYPESCRIPT.test(entry.name) && !isInstalled) {
        this.#read(name, path, STRICT); // video has this suffix too
      }
    }
  }

  readFolder(prefix, folder) {
    this.#prefixes.set(folder, prefix);
    this.#readBelow(prefix, folder, storesAbove(folder).length > 0);
    return prefix;
  }

  // Says where a folder's files are, if they have been read.
  #prefixOf(folder) {
    const holder = upFrom(folder).find((path) => this.#prefixes.has(path));
    if (!holder) return undefined;
    const parts = relative(holder, folder).split(sep).filter(Boolean);
    return this.#prefixes.get(holder) + parts.map((part) => `${part}/`).join("");
  }

  // Reads each package once, under the first that needs it, and links the others to it.
  readDependencies(granted, replaced) {
    const packages = new Map(granted.map((each) => [each.prefix, each]));
    for (const user of packages.values()) {
      for (const name of dependencyNames(this.sources.get(`${user.prefix}package.json`))) {
        const folder = !replaced.has(name) && installed(name, user);
        if (!folder) continue;
        const place = `${user.prefix}${STORE}/${name}/`;
        const prefix = this.#prefixOf(folder) ?? this.readFolder(place, folder);
        if (prefix !== place) this.sources.set(place, prefix);
        if (!packages.has(prefix)) packages.set(prefix, { folder, prefix, stores: user.stores });
      }
    }
  }
}

// The guest knows JSON and TypeScript by the name.
function withSuffix(name, file) {
  const suffix = extname(file);
  return /^\.(json|[mc]?ts)$/.test(suffix) && !name.endsWith(suffix) ? name + suffix : name;
}

// `urls` are pairs of a name and a file: URL. `sources` names the modules that were given as text.
export function read(urls, sources) {
  const [reader, packages, replaced] = [new Reader(), [], new Set(sources)];
  try {
    for (const [name, url] of urls) {
      const path = fileURLToPath(url);
      if (!statSync(path).isDirectory()) {
        reader.readFile(withSuffix(name, path), path);
        replaced.add(name);
        continue;
      }
      const folder = realpathSync(path);
      const prefix = reader.readFolder(`${name}/`.replace(/^\.\//, ""), folder);
      const outermost = [path, folder].flatMap((each) => storesAbove(each).slice(-1));
      const stores = [...outermost.map((store) => realpathSync(store)), join(folder, STORE)];
      packages.push({ folder, prefix, stores });
    }
    reader.readDependencies(packages, replaced);
  } catch (error) {
    throw error.syscall ? fileError(error.code, error.path, "This is a path on the host.") : error;
  }
  return [...reader.sources];
}
