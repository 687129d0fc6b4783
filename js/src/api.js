// What every host exports.
export { callKey } from "./call_key.js";
export { FunctionError, SandroomError } from "./errors.js";
export { Isolate } from "./isolate/isolate.js";
