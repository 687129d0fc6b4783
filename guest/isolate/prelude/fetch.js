// fetch. The host sends one request at a time, so each hop of a redirect meets its rules.
const { ask, cell } = require("core");
const { begin } = require("calls");
const { bodyOf, Request, Response } = require("http");
const { URL } = require("url");
const AT_ONCE = 6; // the host refuses more
const MAX_REDIRECTS = 20;
const REDIRECTS = [301, 302, 303, 307, 308];
const FRAMING = ["host", "content-length", "transfer-encoding", "connection", "accept-encoding"];

let queue; // of the cell that is running

async function inTurn(send) {
  if (queue?.cell !== cell.count) queue = { cell: cell.count, sending: 0, waiting: [] };
  const mine = queue;
  while (mine.sending >= AT_ONCE) await new Promise((resume) => mine.waiting.push(resume));
  mine.sending++;
  try {
    return await send();
  } finally {
    mine.sending--;
    mine.waiting.shift()?.();
  }
}

function exchange(url, method, headers, body, signal) {
  signal?.throwIfAborted();
  if (url.protocol !== "http:" && url.protocol !== "https:") {
    throw new TypeError(`fetch cannot use ${url.protocol}`);
  }
  if (url.username || url.password) throw new TypeError("fetch cannot use a URL with a login");
  const target = url.origin + url.pathname + url.search;
  const reply = ask("fetch", method, target, headers, body && body.toBase64());
  return new Promise((resolve, reject) => {
    const abort = () => {
      if (cell.calls?.delete(reply[1])) ask("cancel", reply[1]);
      reject(signal.reason);
    };
    const pending = Promise.resolve(begin(reply, TypeError));
    signal?.addEventListener("abort", abort);
    pending.then(resolve, reject).finally(() => signal?.removeEventListener("abort", abort));
  });
}

exports.fetch = async (input, options) => {
  const request = new Request(input, options);
  let [url, method, body] = [new URL(request.url), request.method, bodyOf(request)];
  let headers = [...request.headers].filter(([name]) => !FRAMING.includes(name));
  if (!request.headers.has("accept")) headers.push(["accept", "*/*"]);
  if (!request.headers.has("user-agent")) headers.push(["user-agent", "sandroom"]);
  for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
    const [status, statusText, fields, content] = await inTurn(() =>
      exchange(url, method, headers, body, request.signal),
    );
    const response = new Response(content, { status, statusText, headers: fields });
    const location = REDIRECTS.includes(status) && response.headers.get("location");
    if (!location || request.redirect === "manual") {
      return Object.assign(response, { url: url.href.split("#")[0], redirected: hops > 0 });
    }
    if (request.redirect === "error") throw new TypeError("The server answered with a redirect");
    const next = new URL(location, url);
    const drop = (pattern) => (headers = headers.filter(([name]) => !pattern.test(name)));
    if (next.origin !== url.origin) drop(/^(authorization|cookie)$/);
    if (status === 303 ? method !== "HEAD" : status < 303 && method === "POST") {
      [method, body] = ["GET", null];
      drop(/^content-/);
    }
    url = next;
  }
  throw new TypeError(`The server redirected more than ${MAX_REDIRECTS} times`);
};
