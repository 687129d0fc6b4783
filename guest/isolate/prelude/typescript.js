// Strips types for the host, which asks a guest that runs no cells.
const { strip } = require("bundles").load("typescript");

// Garbage is next collected when the heap has grown by half, counting this. That puts off the
// first collection until a long source needs it.
void [new ArrayBuffer(1 << 20), {}];

exports.answer = (code, isModule) => JSON.stringify(["done", strip(code, isModule)]);
