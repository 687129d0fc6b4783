// The parts of a URL, and how text becomes them under the WHATWG URL Standard.
//
// The standard walks a state machine over each character. Cutting at delimiters gives the same
// parts, and leaves the walking to built-ins.

const { parseHost } = require("url_host");
const { encode } = require("url_percent");

const DEFAULT_PORTS = {
  __proto__: null, http: "80", https: "443", ws: "80", wss: "443", ftp: "21", file: "",
};
const DRIVE = /^[a-z][:|]$/i;
const STARTS_WITH_DRIVE = /^[a-z][:|](?:\/|$)/i;
const NORMAL_DRIVE = /^[a-z]:$/i;

const withoutBreaks = (text) => text.replace(/[\t\n\r]/g, "");

// The text before and after the first mark; null for the second if there is no mark.
function cut(text, mark, from = 0) {
  const at = text.indexOf(mark, from);
  return at < 0 ? [text, null] : [text.slice(0, at), text.slice(at + 1)];
}

const cutPort = (text) => cut(text, ":", text.startsWith("[") ? text.indexOf("]") : 0);

// Methods that can be refused return whether they took the text.
class UrlRecord {
  scheme = "";
  username = "";
  password = "";
  host = null;
  port = "";
  path = []; // segments, or one string for the likes of mailto:
  query = null;
  fragment = null;

  get isSpecial() {
    return this.scheme in DEFAULT_PORTS;
  }

  get isOpaque() {
    return typeof this.path === "string";
  }

  get takesLoginAndPort() {
    return Boolean(this.host) && this.scheme !== "file";
  }

  get hasLoginOrPort() {
    return Boolean(this.username || this.password || this.port);
  }

  get hostAndPort() {
    return (this.host ?? "") + (this.port && `:${this.port}`);
  }

  get pathname() {
    if (this.isOpaque) return this.path;
    return this.path.length > 0 ? `/${this.path.join("/")}` : "";
  }

  get href() {
    const { pathname, query, fragment } = this;
    const login = this.username + (this.password && `:${this.password}`);
    let text = `${this.scheme}:`;
    if (this.host !== null) text += `//${login && `${login}@`}${this.hostAndPort}`;
    else if (pathname.startsWith("//")) text += "/."; // or it would be read back as a host
    text += query === null ? pathname : `${pathname}?${query}`;
    return fragment === null ? text : `${text}#${fragment}`;
  }

  withSlashes(text) {
    return this.isSpecial ? text.replaceAll("\\", "/") : text;
  }

  changeScheme(scheme) {
    if (scheme in DEFAULT_PORTS !== this.isSpecial) return;
    if (scheme === "file" ? this.hasLoginOrPort : this.scheme === "file" && !this.host) return;
    this.scheme = scheme;
    this.setPort(this.port);
  }

  setHost(text) {
    const isFile = this.scheme === "file";
    const host = isFile && text === "" ? "" : parseHost(text, this.isSpecial);
    if (host === null) return false;
    this.host = isFile && host === "localhost" ? "" : host;
    return true;
  }

  setPort(digits) {
    if (!/^\d*$/.test(digits) || Number(digits) > 65535) return false;
    const port = digits && String(Number(digits));
    this.port = port === DEFAULT_PORTS[this.scheme] ? "" : port;
    return true;
  }

  setQuery(text) {
    this.query = text && (this.isSpecial ? encode.specialQuery : encode.query)(text);
  }

  setFragment(text) {
    this.fragment = text && encode.fragment(text);
  }

  // Follows a path, given without its first slash, from the segments already there.
  walk(text) {
    const segments = encode.path(text).split("/");
    segments.forEach((segment, at) => {
      const dots = segment.length <= 6 ? segment.replace(/%2e/gi, ".") : "";
      if (dots === "." || dots === "..") {
        if (dots === "..") this.#goUp();
        if (at === segments.length - 1) this.path.push("");
      } else {
        const isDrive = this.scheme === "file" && this.path.length === 0 && DRIVE.test(segment);
        this.path.push(isDrive ? `${segment[0]}:` : segment);
      }
    });
  }

  #goUp() {
    const atDrive = this.scheme === "file" && NORMAL_DRIVE.test(this.path.join("/"));
    if (!atDrive) this.path.pop();
  }

  // Reads all that lies between the scheme and the query. `base` has the same scheme, or is null.
  locate(text, base) {
    if (this.scheme === "file") return this.#locateFile(text, base);
    if (this.isSpecial && (base === null || text.startsWith("//"))) {
      return this.#readAuthorityAndPath(text.replace(/^\/+/, ""));
    }
    if (text.startsWith("//")) return this.#readAuthorityAndPath(text.slice(2));
    if (base !== null) this.#resolve(text, base);
    else if (text.startsWith("/")) this.walk(text.slice(1));
    else this.path = encode.opaque(text);
    return true;
  }

  #resolve(text, base) {
    const { username, password, host, port } = base;
    Object.assign(this, { username, password, host, port });
    if (text.startsWith("/")) return this.walk(text.slice(1));
    this.path = base.path.slice();
    if (text === "") {
      this.query ??= base.query;
    } else {
      this.#goUp();
      this.walk(text);
    }
  }

  #readAuthorityAndPath(text) {
    const [authority, path] = cut(text, "/");
    const at = authority.lastIndexOf("@");
    const [host, port] = cutPort(authority.slice(at + 1));
    if (host === "" && authority !== "") return false;
    if (at >= 0) {
      const [username, password] = cut(authority.slice(0, at), ":");
      this.username = encode.userinfo(username);
      this.password = encode.userinfo(password ?? "");
    }
    if (path !== null || this.isSpecial) this.walk(path ?? "");
    return this.setHost(host) && this.setPort(port ?? "");
  }

  #locateFile(text, base) {
    if (text.startsWith("//") && !STARTS_WITH_DRIVE.test(text.slice(2))) {
      const [host, path] = cut(text.slice(2), "/");
      this.walk(path ?? "");
      return this.setHost(host);
    }
    const path = text.replace(/^\/\/?/, "");
    this.host = base === null || text.startsWith("//") ? "" : base.host;
    if (base === null || STARTS_WITH_DRIVE.test(path)) {
      this.walk(path);
    } else {
      if (NORMAL_DRIVE.test(base.path[0])) this.path = [base.path[0]]; // "/" stays on the drive
      this.#resolve(text, base);
    }
    return true;
  }
}

function trimmed(text) {
  let end = text.length;
  while (end > 0 && text[end - 1] <= " ") end--; // a pattern ending in $ would be quadratic
  return text.slice(0, end).replace(/^[\0- ]+/, "");
}

// Gives a record, or null if the text is no URL.
function parse(input, base = null) {
  const [beforeFragment, fragment] = cut(withoutBreaks(trimmed(input)), "#");
  const [location, query] = cut(beforeFragment, "?");
  const prefix = /^[a-z][a-z\d+.-]*:/i.exec(location)?.[0] ?? "";
  const url = new UrlRecord();
  if (prefix) {
    url.scheme = prefix.slice(0, -1).toLowerCase();
    if (!url.isSpecial || url.scheme !== base?.scheme) base = null;
  } else {
    if (base === null || (base.isOpaque && (beforeFragment !== "" || fragment === null))) {
      return null;
    }
    url.scheme = base.scheme;
  }
  url.setQuery(query);
  url.setFragment(fragment);
  return url.locate(url.withSlashes(location.slice(prefix.length)), base) ? url : null;
}

Object.assign(exports, { cutPort, parse, withoutBreaks });
