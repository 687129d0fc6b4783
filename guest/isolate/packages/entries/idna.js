// The mapping of international domain names (Unicode's TR 46), for URL.
export { toASCII } from "tr46";
