// Writes a cell's inputs as JavaScript, which runs before it.
// sandroom/walls/isolate/inputs.py writes the same text, since running it costs gas.
import { entriesOf, show } from "../checks.js";
import { invalid } from "../errors.js";
import { encodeInput, TAG } from "../tagged.js";

export const IDENTIFIER = /^[\p{XID_Start}$_][\p{XID_Continue}$]*$/u;
// Reserved words, and globals that cannot be assigned or that later inputs need.
export const WORDS = new Set(
  `arguments await break case catch class const continue debugger default delete do else enum eval
  export extends false finally for function if implements import in instanceof interface let new
  null package private protected public return static super switch this throw true try typeof var
  void while with yield undefined NaN Infinity globalThis JSON`.split(/\s+/),
);
const REVIVER =
  ",(_,v)=>{const[k,c]=v?.$sandroom??[];" +
  'return k=="bigint"?c[0]=="-"?-BigInt("0x"+c.slice(1)):BigInt("0x"+c)' +
  ':k=="bytes"?Uint8Array.fromBase64?.(c)??new Uint8Array(Buffer.from(c,"base64"))' +
  ':k=="number"?new Float64Array(BigUint64Array.of(BigInt("0x"+c)).buffer)[0]' +
  ':k=="entries"?Object.fromEntries(c):v}';

// Gives a statement that declares the inputs, or "" if there are none.
export function declaration(inputs) {
  const entries = entriesOf("inputs", inputs);
  if (!entries.length) return "";
  const names = entries.map(([name]) => name);
  for (const name of names) {
    if (!IDENTIFIER.test(name) || WORDS.has(name) || name === "host") {
      throw invalid(
        `${show(name)} cannot name an input of a javascript cell.`,
        "Use a plain variable's name that is not reserved, such as user_id.",
      );
    }
  }
  const text = JSON.stringify(entries.map(encodeInput));
  // The cell runner would take a source URL's comment in a string for the code's name.
  const literal = JSON.stringify(text).replaceAll("//#", "//\\#");
  return `var[${names}]=JSON.parse(${literal}${text.includes(TAG) ? REVIVER : ""})`;
}
