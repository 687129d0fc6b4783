// What the build of the collation data shares with its readers.
export const FIRST_HAN = 0x10000; // a primary weight, above those of all other scripts
export const PLAIN = [0x20, 2, 0]; // the rest of an element that has no accent or variant
