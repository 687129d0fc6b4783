// Builds the page. A string only ever becomes a text node or an attribute's value, never markup.

// These would hide or reorder what is around them, as in a name that seems to end in ".txt".
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\p{Surrogate}]/gu;
const escaped = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;

export const escapeInvisible = (text) => `${text}`.replace(INVISIBLE, escaped);

const isAbsent = (value) => value === null || value === undefined || value === false;

export const nodesOf = (children) =>
  [children]
    .flat(Infinity)
    .filter((child) => !isAbsent(child) && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(escapeInvisible(child))));

function fill(element, classes, attributes, children) {
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element[name] = value;
    else if (!isAbsent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const node of nodesOf(children)) element.append(node);
  return element;
}

// `kind` is a tag and its classes, as in "p.quiet".
export function h(kind, attributes, ...children) {
  const [tag, ...classes] = kind.split(".");
  return fill(document.createElement(tag), classes, attributes, children);
}

export function svg(kind, attributes, ...children) {
  const [tag, ...classes] = kind.split(".");
  return fill(
    document.createElementNS("http://www.w3.org/2000/svg", tag),
    classes,
    attributes,
    children,
  );
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "aria-busy") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  show(old, [...fresh.childNodes]);
}

// Changes only what differs, so that focus, selection and scrolling outlast a refresh.
// Siblings that come and go need a data-key.
export function show(parent, ...children) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = nodesOf(children).map((fresh) => {
    const old = spare.get(identity(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
