// What every host exports.
export { FunctionError, SandroomError } from "./errors.js";
export { Isolate } from "./isolate/isolate.js";
