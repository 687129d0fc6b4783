// What `Intl` means in FormatJS's code.
export const formatjsIntl = require("bundle:intl").formatjs;
