// Turns a cell into the body of a function, with every line where it was.
//
// Top-level declarations become assignments, so that they outlive the cell and can be made again.
// A top-level `await` becomes a `yield`, so that the runner decides whether the cell goes on.
// The code of nested functions is left alone, since programs send it elsewhere as text.
"use strict";
const acorn = require("./bundles.cjs").load("acorn");

const CELL = "$sandroom";
const VALUE = "$sandroomValue";
const OPTIONS = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
  allowReturnOutsideFunction: true,
  allowHashBang: true,
};
const FUNCTION = /^(FunctionDeclaration|FunctionExpression|ArrowFunctionExpression|StaticBlock)$/;
const ASSIGNMENT = /^(AssignmentExpression|UpdateExpression|ForInStatement|ForOfStatement)$/;
const COMPOUND = /^(If|Try|Switch|While|DoWhile|For|ForIn|ForOf)Statement$/;

const isNode = (value) => typeof value?.type === "string";
const nameOf = (node) => node.name ?? node.value;
const lineOf = (code, node) => acorn.getLineInfo(code, node.start);

function boundNames(pattern) {
  if (!pattern) return [];
  if (pattern.type === "Identifier") return [pattern.name];
  const parts = pattern.properties ?? pattern.elements;
  return parts?.flatMap(boundNames) ?? boundNames(pattern.left ?? pattern.argument ?? pattern.value);
}

// Returns the code and its tree. `{ a: 1 }` is an object here, as in a console, and not a block.
function parse(code) {
  if (code.trimStart().startsWith("{") && code.trimEnd().endsWith("}")) {
    try {
      return [`(${code})`, acorn.parse(`(${code})`, OPTIONS)];
    } catch {}
  }
  return [code, acorn.parse(code, OPTIONS)];
}

class Rewriter {
  edits = [];
  imports = [];
  used = new Set(); // every name that occurs outside an import
  assigned = new Set(); // every name that is assigned to, in any scope
  functions = new Set();
  vars = new Set();
  declared = new Set();
  kind = "function";

  constructor(code) {
    this.code = code;
  }

  insert(at, text) {
    this.edits.push({ at, end: at, text });
  }

  replace(at, end, text = "") {
    this.edits.push({ at, end, text: text + this.code.slice(at, end).replace(/[^\r\n]/g, "") });
  }

  wrap(node, before, after, place, inner = node) {
    this.insert(node.start, before);
    this.visit(inner, place);
    this.insert(node.end, after);
  }

  // What was a declaration could end at a line break, where an expression would go on.
  terminate(node) {
    if (this.code[node.end - 1] !== ";") this.insert(node.end, ";");
  }

  children(node, place) {
    for (const [key, value] of Object.entries(node)) {
      const inner = key === "finalizer" && place === "block" ? "finally" : place;
      for (const child of Array.isArray(value) ? value : [value]) {
        if (isNode(child)) this.visit(child, inner, node);
      }
    }
  }

  // `place` is "block" or "finally" in the cell's own code, and "function" inside a function.
  visit(node, place, parent) {
    if (node.type === "Identifier") return this.used.add(node.name);
    if (node.type === "MetaProperty" && node.meta.name === "import") {
      return this.replace(node.start, node.end, `${CELL}.meta`);
    }
    if (ASSIGNMENT.test(node.type)) for (const name of boundNames(node.left ?? node.argument)) this.assigned.add(name);
    if (place === "function" || FUNCTION.test(node.type)) return this.children(node, "function");
    if (node.type === "ExpressionStatement") return this.expression(node, node.expression, place);
    if (node.type === "AwaitExpression") return this.awaiting(node, place);
    if (node.kind === "var") return this.variables(node, place, parent);
    if (node.kind === "await using" || node.await) this.kind = "async function*";
    if (!node.await) return this.children(node, place);
    for (const part of [node.left, node.right]) this.visit(part, place, node);
    this.wrap(node.body, "{yield;", "}", place);
  }

  expression(statement, expression, place) {
    const isCall = /^(Call|Chain|Import)Expression$/.test(expression.type);
    const keep = place === "finally" ? "void " : `${VALUE}=`; // and `0,` keeps that from naming a function
    this.insert(statement.start, `${keep}${isCall ? `${CELL}.track` : ""}((0,`);
    this.visit(expression, place);
    this.insert(statement.end - (this.code[statement.end - 1] === ";"), "))");
    this.terminate(statement);
  }

  awaiting(node, place) {
    if (this.kind === "function") this.kind = "function*";
    this.replace(node.start, node.start + "await".length, "(yield(");
    this.visit(node.argument, place);
    this.insert(node.end, "))");
  }

  variables(node, place, parent) {
    const names = node.declarations.flatMap(({ id }) => boundNames(id));
    const isTarget = parent?.left === node; // of a for-in or for-of
    this.replace(node.start, node.start + node.kind.length, isTarget ? "" : "void(");
    for (const declarator of node.declarations) {
      this.children(declarator, place);
      if (!declarator.init && node.kind !== "var") this.insert(declarator.end, "=void 0");
    }
    if (!isTarget) this.insert(node.declarations.at(-1).end, ")");
    if (!isTarget && parent?.init !== node) this.terminate(node);
    for (const name of node.kind === "var" ? names : []) this.vars.add(name);
  }

  declaration(node) {
    const names = node.id ? [node.id.name] : node.declarations.flatMap(({ id }) => boundNames(id));
    for (const name of names) this.declared.add(name);
    this.insert(node.start, `${CELL}.open(${JSON.stringify(names)});`);
    if (node.id) this.wrap(node, `${node.id.name}=`, ";", "block");
    else this.variables(node, "block");
    this.insert(node.end, `${CELL}.close({${names}},${node.kind === "const"});`);
  }

  takeImport(node) {
    const specifiers = node.type === "ImportDeclaration" ? node.specifiers : [];
    const bindings = specifiers.map(({ type, local, imported }) => ({
      name: local.name,
      exported: type === "ImportDefaultSpecifier" ? "default" : imported && nameOf(imported),
    }));
    if (node.source) this.imports.push({ from: node.source.value, bindings, ...lineOf(this.code, node) });
    this.replace(node.start, node.end, ";");
  }

  topLevel(node) {
    if (node.type === "ExportDefaultDeclaration" && !/Declaration$/.test(node.declaration.id && node.declaration.type)) {
      const keywords = /export\s+default/y;
      keywords.lastIndex = node.start;
      this.replace(node.start, keywords.test(this.code) ? keywords.lastIndex : node.declaration.start);
      return this.expression({ start: this.edits.at(-1).end, end: node.end }, node.declaration, "block");
    }
    if (/^Export/.test(node.type) && node.declaration) {
      this.replace(node.start, node.declaration.start, ";");
      return this.topLevel(node.declaration);
    }
    if (/^(Import|Export)/.test(node.type)) return this.takeImport(node);
    if (node.type === "ClassDeclaration" || /^(var|let|const)$/.test(node.kind)) return this.declaration(node);
    if (node.type === "FunctionDeclaration") this.functions.add(node.id.name);
    if (COMPOUND.test(node.type)) this.insert(node.start, `${VALUE}=void 0;`);
    this.visit(node, "block");
  }

  // Returns the new code, and for each line how far each of its columns has moved.
  apply() {
    const shifts = new Map();
    let [body, done, line, column, shift] = ["", 0, 1, 0, 0];
    const append = (text) => {
      const lines = text.split("\n");
      if (lines.length > 1) [line, column, shift] = [line + lines.length - 1, 0, 0];
      column += lines.at(-1).length;
      body += text;
    };
    for (const { at, end, text } of this.edits.sort((a, b) => a.at - b.at)) {
      append(this.code.slice(done, at));
      append(text);
      if (!text.includes("\n")) shift += text.length - (end - at);
      if (!shifts.has(line)) shifts.set(line, []);
      shifts.get(line).push([column, shift]);
      done = end;
    }
    return { body: body + this.code.slice(done), shifts };
  }
}

// `localNames(used, declared)` chooses the names that are the function's own variables, and not globals.
exports.rewrite = (source, localNames) => {
  const [code, tree] = parse(source.replace(/^#!/, "//"));
  const rewriter = new Rewriter(code);
  for (const node of tree.body) rewriter.topLevel(node);
  const { kind, imports, used, assigned, functions, vars, declared } = rewriter;
  const imported = imports.flatMap(({ bindings }) => bindings.map(({ name }) => name));
  const locals = localNames(used, [...functions, ...vars, ...declared, ...imported]);
  const links = [...new Set([...locals, ...functions])].map(
    (name) => `["${name}",()=>${name},(${VALUE})=>${name}=${VALUE},${functions.has(name)}]`,
  );
  const strict = tree.body.some(({ directive }) => directive === "use strict") ? '"use strict";' : "";
  const { body, shifts } = rewriter.apply();
  const head =
    `(function(${CELL}){let [${locals}]=${CELL}.inherit(${JSON.stringify(locals)});` +
    `return ${kind}(){${strict}let ${VALUE};${CELL}.link([${links}]);${CELL}.open(${JSON.stringify([...vars])});`;
  return {
    script: `${head}\n${body}\n;return ${VALUE}}})`, // the cell starts on its second line
    yields: kind !== "function",
    imports,
    assigned,
    originalColumn: (line, column) =>
      Math.max(1, column - (shifts.get(line)?.findLast(([start]) => start < column)?.[1] ?? 0)),
  };
};
