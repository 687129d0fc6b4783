// Reads a file that intl/build wrote. A restored snapshot reads those of a later version, so a file
// whose form changes needs a new name.
const { text } = require("prelude:bundles");

export const readData = (name) => JSON.parse(text(`intl.${name}.json`) ?? "null");
