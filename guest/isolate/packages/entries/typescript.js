// Turns TypeScript into JavaScript with sucrase, and keeps each line and nearly each column.
// It extends sucrase's own classes, so check it whenever that pin changes.
import identifyShadowedGlobals from "sucrase/dist/esm/identifyShadowedGlobals.js";
import { parse } from "sucrase/dist/esm/parser/index.js";
import { TokenType as tt } from "sucrase/dist/esm/parser/tokenizer/types.js";
import TokenProcessor from "sucrase/dist/esm/TokenProcessor.js";
import ESMImportTransformer from "sucrase/dist/esm/transformers/ESMImportTransformer.js";
import RootTransformer from "sucrase/dist/esm/transformers/RootTransformer.js";
import TypeScriptTransformer from "sucrase/dist/esm/transformers/TypeScriptTransformer.js";
import specifierAt from "sucrase/dist/esm/util/getImportExportSpecifierInfo.js";
import getTSImportedNames from "sucrase/dist/esm/util/getTSImportedNames.js";

const FAILED = "// This TypeScript does not compile."; // prelude/modules.js looks for it
const SELF = "$$enum"; // inside an enum, whose own name may also be a member's
const ENDS_WITH_ITS_LINE = [tt._return, tt._throw, tt._yield];
const NO_NAMES = { claimFreeName: (name) => name }; // only the lowering of class fields uses them

const blank = (text) =>
  text.includes("\n") ? text.split("\n").map(blank).join("\n") : " ".repeat(text.length);

// Copies the source only where something changes, and leaves spaces for what is removed.
class Output extends TokenProcessor {
  copied = 0; // how much of the source `resultCode` stands for

  #copyUpTo(end) {
    if (end <= this.copied) return;
    this.resultCode += this.code.slice(this.copied, end);
    this.copied = end;
  }

  replaceTokens(count, text) {
    const { start } = this.tokens[this.tokenIndex];
    const { end } = this.tokens[(this.tokenIndex += count) - 1];
    this.#copyUpTo(start);
    const spaces = blank(this.code.slice(start, end));
    this.resultCode += text ? text + spaces.replace(RegExp(`^ {0,${text.length}}`), "") : spaces;
    this.copied = end;
  }

  replaceToken(text) {
    this.replaceTokens(1, text);
  }

  replaceTokenTrimmingLeftWhitespace(text) {
    this.replaceTokens(1, text);
  }

  copyToken() {
    this.tokenIndex++;
  }

  appendCode(text) {
    this.#copyUpTo(this.tokenIndex ? this.tokens[this.tokenIndex - 1].end : this.tokens[0].start);
    this.resultCode += text;
  }

  snapshot() {
    return [this.resultCode, this.tokenIndex, this.copied];
  }

  restoreToSnapshot(snapshot) {
    [this.resultCode, this.tokenIndex, this.copied] = snapshot;
  }

  finish() {
    this.#copyUpTo(this.code.length);
    return this.resultCode;
  }
}

class Enums extends TypeScriptTransformer {
  #seen = new Set();

  // An enum replaces that of an earlier cell, and merges only with those of its own.
  processEnum(isExport = false) {
    const { tokens } = this;
    while (!tokens.matches1(tt._enum)) tokens.removeToken();
    const name = tokens.identifierNameAtRelativeIndex(1);
    const declared = `var ${name} = ${this.#seen.has(name) ? `${name} ?? {}` : "{}"}`;
    const exported = isExport && !this.#seen.has(`export ${name}`) ? "export " : "";
    this.#seen.add(name).add(exported + name);
    tokens.replaceTokens(2, `${exported}${declared}; (function (${SELF})`);
    tokens.copyExpectedToken(tt.braceL);
    this.processEnumBody(SELF);
    tokens.copyExpectedToken(tt.braceR);
    tokens.appendCode(`)(${name});`);
  }

  // A member that is text has no reverse mapping, however its value is written.
  processExplicitValueEnumMember(name, key, variable) {
    const end = this.tokens.currentToken().rhsEndIndex;
    const member = `${name}[${key}]`;
    this.tokens.appendCode(variable ? `const ${variable} = ${member}` : member);
    while (this.tokens.currentIndex() < end) this.rootTransformer.processToken();
    this.tokens.appendCode(`; if (typeof ${member} !== "string") ${name}[${member}] = ${key};`);
  }
}

// tsc drops the imports that a file does not use as values, but a later cell may use them. Those
// that may be types are read from the module's namespace, where a missing name is no error.
class CellImports extends ESMImportTransformer {
  #optional = new Set();

  shouldAutomaticallyElideImportedName(name) {
    return this.#optional.has(name);
  }

  #mayBeType(name) {
    if (this.nonTypeIdentifiers.has(name)) return false;
    const isNamed = (token) => token.isType && this.tokens.rawCodeForToken(token) === name;
    return /^[A-Z]/.test(name) || this.tokens.tokens.some(isNamed);
  }

  processImport() {
    const { tokens } = this;
    const names = [];
    let at = tokens.currentIndex() + 1;
    if (tokens.matches2AtIndex(at, tt.name, tt.comma)) at += 2; // the default import
    if (tokens.matches1AtIndex(at, tt.braceL)) {
      for (at++; !tokens.matches1AtIndex(at, tt.braceR); ) {
        const { isType, leftName, rightName, endIndex } = specifierAt(tokens, at);
        if (!isType && this.#mayBeType(rightName)) {
          this.#optional.add(rightName);
          names.push(`${leftName}: ${rightName}`);
        }
        at = endIndex + Number(tokens.matches1AtIndex(endIndex, tt.comma));
      }
    }
    if (names.length) {
      const source = tokens.rawCodeForToken(tokens.tokens[at + 2]);
      tokens.appendCode(`const { ${names} } = await import(${source});`);
    }
    return super.processImport();
  }
}

class Stripper extends RootTransformer {
  #enums;
  #imports;
  #scopes;
  #isModule;

  constructor(code, isModule) {
    const { tokens, scopes } = parse(code, false, true, false);
    const tokenProcessor = new Output(code, tokens, false, true);
    super({ tokenProcessor, nameManager: NO_NAMES }, [], false, { disableESTransforms: true });
    this.#enums = new Enums(this, tokenProcessor, false);
    this.#scopes = scopes;
    this.#isModule = isModule;
  }

  // It makes three passes over the tokens, so it is made only for code that needs it.
  #makeImports() {
    identifyShadowedGlobals(this.tokens, this.#scopes, getTSImportedNames(this.tokens));
    const Imports = this.#isModule ? ESMImportTransformer : CellImports;
    return new Imports(this.tokens, NO_NAMES, undefined, null, true, false, false, {});
  }

  // Removes the current token, and the types that follow it.
  #remove() {
    const { tokens, tokenIndex } = this.tokens;
    if (tokens[tokenIndex].operandEnd) return this.#assertion();
    let separates = tokenIndex > 0 && tokens[tokenIndex - 1].endsStatement;
    let end = tokenIndex;
    do separates ||= tokens[end].endsStatement;
    while (tokens[++end].isType && !tokens[end].operandEnd);
    // An arrow function's type parameters may hold a line break, so its parenthesis moves up.
    if (tokens[end].type === tt.parenL && ENDS_WITH_ITS_LINE.includes(tokens[tokenIndex - 1]?.type)) {
      return this.tokens.replaceTokens(end + 1 - tokenIndex, "(");
    }
    this.tokens.replaceTokens(end - tokenIndex, separates ? ";" : "");
  }

  // `<T>value` becomes `(value)`. Otherwise `() => <T>{ a: 1 }` would be left with a block.
  #assertion() {
    const output = this.tokens;
    const { tokens, tokenIndex } = output;
    let [start, end] = [tokenIndex + 1, tokens[tokenIndex].operandEnd];
    while (tokens[start].isType && !tokens[start].operandEnd) start++;
    while (tokens[end - 1].isType || tokens[end - 1].type === tt.nonNullAssertion) end--;
    output.replaceTokens(start - tokenIndex, "(");
    while (output.tokenIndex < end) this.processToken();
    output.appendCode(")");
  }

  #importOrExport() {
    if (this.tokens.tokenAtRelativeIndex(1).type === tt.parenL) return false;
    if (this.tokens.tokenIndex) this.tokens.appendCode(";"); // the statement may be removed
    return (this.#imports ??= this.#makeImports()).process() || this.#enums.process();
  }

  // In place of sucrase's, which offers each token to each transformer.
  processToken() {
    const output = this.tokens;
    const token = output.tokens[output.tokenIndex];
    if (token.isType) return this.#remove();
    let isDone = false;
    switch (token.type) {
      case tt.name:
        isDone = token.contextualKeyword && this.processPossibleAsyncArrowWithTypeParams();
        break;
      case tt.parenR:
        isDone = output.tokens[output.tokenIndex + 1].isType && this.processPossibleArrowParamEnd();
        break;
      default:
        isDone = HANDLERS[token.type]?.(this);
    }
    if (!isDone) output.tokenIndex++;
  }

  static handlers() {
    const handlers = { __proto__: null };
    const handle = (types, handler) => types.forEach((type) => (handlers[type] = handler));
    const modifiers = [tt._public, tt._protected, tt._private, tt._readonly, tt._override];
    handle([...modifiers, tt._abstract, tt.nonNullAssertion], (self) => (self.#remove(), true));
    handle([tt._class], (self) => (self.processClass(), true));
    handle([tt._async], (self) => self.processPossibleAsyncArrowWithTypeParams());
    handle([tt._enum, tt._const], (self) => self.#enum());
    handle([tt._import, tt._export], (self) => self.#importOrExport());
    return handlers;
  }

  #enum() {
    const { tokens } = this;
    if (!tokens.matches1(tt._enum) && !tokens.matches2(tt._const, tt._enum)) return false;
    this.#enums.processEnum();
    return true;
  }

  strip() {
    const output = this.tokens;
    const { length } = output.tokens;
    while (output.tokenIndex < length) this.processToken();
    return output.finish();
  }
}
const HANDLERS = Stripper.handlers();

function stripCell(code) {
  if (code.trimStart()[0] === "{" && code.trimEnd().endsWith("}")) {
    try {
      return new Stripper(`(${code})`, false).strip().slice(1, -1); // an object, as in a console
    } catch {}
  }
  return new Stripper(code, false).strip();
}

// Gives code that throws the error where it is in the source, so that every runner reports it.
function failure(source, thrown) {
  const { line = 1, column = 1 } = thrown.loc ?? {};
  const name = thrown instanceof RangeError ? "RangeError" : "SyntaxError";
  const message = thrown.message.replace(/ \(\d+:\d+\)$/, "");
  const statement = `throw new ${name}(${JSON.stringify(message)});`;
  const indent = " ".repeat(Math.max(column - 1 - "throw new ".length, 0));
  const [url = ""] = source.match(/^\/\/# sourceURL=.*/gm)?.slice(-1) ?? [];
  const code = `${"\n".repeat(line - 1)}${indent}${statement}\n${url}\n${FAILED}`;
  return { code, error: { name, message, line, column } };
}

export function strip(code, isModule) {
  try {
    return { code: isModule ? new Stripper(code, true).strip() : stripCell(code) };
  } catch (error) {
    return failure(code, error);
  }
}
