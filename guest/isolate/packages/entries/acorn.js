// For the cells of Node in a Linux room, which are rewritten: see guest/node/rewrite.cjs.
export { getLineInfo, parse } from "acorn";
