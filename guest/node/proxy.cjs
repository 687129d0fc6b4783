// Preloaded into Node in a room with a network. Older versions ignore the proxy variables.
"use strict";

const DISPATCHER = Symbol.for("undici.globalDispatcher.1");
const OWN = /^((.*\.)?(localhost|localhost\.localdomain|sandroom)|127(\.\d+){3}|0\.0\.0\.0|198\.18\.0\.1|::1)$/;

function connect({ hostname, port, protocol, servername }, done) {
  const net = require("node:net");
  const secure = protocol === "https:";
  const host = hostname.replace(/^\[|\]$/g, "");
  port = Number(port) || (secure ? 443 : 80);
  const finish = (socket) => {
    if (!secure) return done(null, socket);
    servername ||= net.isIP(host) ? undefined : host;
    const wrapped = require("node:tls").connect({ socket, host, servername });
    wrapped.once("error", done).once("secureConnect", () => done(null, wrapped.off("error", done)));
  };
  if (OWN.test(host)) {
    const socket = net.connect(port, host, () => finish(socket.off("error", done)));
    return socket.once("error", done);
  }
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  require("node:http")
    .request(process.env.HTTPS_PROXY, { method: "CONNECT", path, headers: { host: path } })
    .once("error", done)
    .once("connect", (response, socket) => {
      if (response.statusCode === 200) return finish(socket);
      socket.destroy();
      done(new Error(response.statusMessage));
    })
    .end();
}

const builtInFetch = globalThis.fetch;
if (builtInFetch && !process.allowedNodeEnvironmentFlags.has("--use-env-proxy")) {
  let routed = false;
  globalThis.fetch = function fetch(...args) {
    if (!routed && process.env.HTTPS_PROXY) {
      routed = true;
      new Headers(); // loads Node's HTTP client, whose classes are reachable only this way
      const current = globalThis[DISPATCHER];
      if (current.constructor.name === "Agent") {
        globalThis[DISPATCHER] = new current.constructor({ connect });
      }
    }
    return builtInFetch(...args);
  };
}
