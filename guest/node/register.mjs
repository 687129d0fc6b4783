// `node --import` takes this, to run a script in TypeScript.
import loaders from "./loaders.cjs";

loaders.extendImport();
