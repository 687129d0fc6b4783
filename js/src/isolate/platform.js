// What differs between hosts. The package's entry point for each fills it in.
export const platform = {
  guestModule: undefined, // () => WebAssembly.Module, or a promise of it
  guestCode: undefined, // () => its bytes
  bundle: undefined, // (file name) => its bytes, at once
  readModules: undefined, // `read` of module_files.js, giving a promise
  crypto: () => globalThis.crypto,
  compiles: true, // whether bytes can become a module
  clockStalls: false, // whether time stands still while code runs
};
