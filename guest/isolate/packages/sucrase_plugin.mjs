// Adapts sucrase as it is bundled. QuickJS only interprets, so each lookup and call that V8 would
// optimise away is paid for, and the rewrites here take them out. entries/typescript.js uses it.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { basename } from "node:path";

const load = (file) => createRequire(import.meta.url)(`sucrase/dist/parser/${file}.js`);
const { TokenType } = load("tokenizer/types");
const ENUMS = {
  tt: TokenType,
  TokenType,
  ContextualKeyword: load("tokenizer/keywords").ContextualKeyword,
  IdentifierRole: load("tokenizer/index").IdentifierRole,
  charCodes: load("util/charcodes").charCodes,
};
const MARK_END = "state.tokens[state.tokens.length - 1].endsStatement = true;";

// For each file, pairs of a text and its replacement.
const PATCHES = {
  "parser/tokenizer/index.js": [
    // The other fields of a token may as well be undefined until they are set.
    [
      "state.tokens.push(new Token());",
      `state.tokens.push({ type: state.type, contextualKeyword: state.contextualKeyword,
        start: state.start, end: state.end, scopeDepth: state.scopeDepth, isType: state.isType });`,
    ],
    // sucrase would pass a decorator on, and QuickJS has none.
    ["finishToken(tt.at);", 'unexpected("Decorators are not supported: call the function");'],
  ],
  "parser/traverser/statement.js": [
    // A removed type must not let two statements without semicolons run together.
    ["!state.error) {\n    parseStatement(true);", `$& if (!state.error) ${MARK_END}`],
    ["    parseClassMember(memberStart, classContextId);", `$& ${MARK_END}`],
  ],
  "parser/traverser/expression.js": [
    [
      "(tt._in & TokenType.PRECEDENCE_MASK) > minPrec &&",
      "state.contextualKeyword !== ContextualKeyword.NONE && $&",
    ],
    // `a + b as T * c` multiplies the sum, which it would no longer do with the type removed.
    ["function parseExprOp(startTokenIndex, minPrec, noIn", "$&, leftPrec = Infinity"],
    ["left operand.\n      parseExprOp(startTokenIndex, minPrec, noIn", "$&, prec"],
    [
      "rescan_gt();\n    parseExprOp(startTokenIndex, minPrec, noIn",
      `rescan_gt();
      const rightPrec = (state.type & TokenType.PRECEDENCE_MASK) + (state.type === tt.exponent);
      if (rightPrec > leftPrec) unexpected("Put parentheses around what is before this operator");
      parseExprOp(startTokenIndex, minPrec, noIn, leftPrec`,
    ],
  ],
  "parser/plugins/typescript.js": [
    ["!hasPrecedingLineBreak() && eat(tt.bang)", "match(tt.bang) && $&"],
    // The `<` of `<T>value` learns where the value ends.
    [
      /(function tsParseTypeAssertion\(\) \{)([^}]*)/g,
      "$1 const first = state.tokens.at(-1); $2 first.operandEnd = state.tokens.length;",
    ],
    // sucrase drops a namespace whole. Its body is parsed as code here, to see that it has none.
    [
      "2 : 1);\n        tsParseModuleOrNamespaceDeclaration();",
      "2 : 1); tsParseModuleOrNamespaceDeclaration(oldIsType);",
    ],
    [
      "2 : 1);\n          tsParseModuleOrNamespaceDeclaration();",
      "2 : 1); tsParseModuleOrNamespaceDeclaration(oldIsType);",
    ],
    [
      /function tsParseModuleOrNamespaceDeclaration\(\) \{\n[^]*?\n\}/g,
      `function tsParseModuleOrNamespaceDeclaration(isDeclared) {
        do parseBindingIdentifier(false); while (eat(tt.dot));
        expect(tt.braceL);
        const first = state.tokens.length;
        state.isType = isDeclared;
        while (!match(tt.braceR) && !state.error) parseStatement(true);
        state.isType = true;
        for (const token of state.tokens.slice(first)) {
          if (!token.isType && token.type !== tt.semi) {
            unexpected("A namespace with values is not supported: use an object", token.start);
          }
          token.isType = true;
        }
        expect(tt.braceR);
      }`,
    ],
  ],
};

function patched(source, file) {
  for (const [text, replacement] of PATCHES[file] ?? []) {
    const changed = source.replaceAll(text, replacement);
    if (changed === source) throw new Error(`This patch does not fit sucrase's ${file}: ${text}`);
    source = changed;
  }
  return source;
}

function inlined(source) {
  const helpers = `
    import { state as $state } from "sucrase/dist/esm/parser/traverser/base.js";
    import { next as $next } from "sucrase/dist/esm/parser/tokenizer/index.js";`;
  const body = source
    .replace(/(?<![\w.])match\((tt\.\w+)\)/g, "($$state.type === $1)")
    .replace(/(?<![\w.])eat\((tt\.\w+)\)/g, "($$state.type === $1 && ($$next(), true))")
    .replace(/(?<![\w.])isContextual\((\w+\.\w+)\)/g, "($$state.contextualKeyword === $1)");
  return body === source ? source : helpers + body;
}

const withConstants = (source) =>
  source.replace(/(?<![\w.])(\w+)\.(\w+)/g, (text, name, member) =>
    Object.hasOwn(ENUMS, name) ? (ENUMS[name][member] ?? text) : text,
  );

export default {
  name: "sucrase",
  setup(bundler) {
    bundler.onLoad({ filter: /sucrase.dist.esm|entries.typescript/ }, ({ path }) => {
      const file = path.replaceAll("\\", "/").split("/dist/esm/")[1] ?? basename(path);
      const source = patched(readFileSync(path, "utf8"), file);
      return { contents: withConstants(file.startsWith("parser/") ? inlined(source) : source) };
    });
  },
};
