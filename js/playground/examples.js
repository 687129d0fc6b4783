export default {
  "State and timers": `var runs = (runs ?? 0) + 1;
console.log("Run number", runs);

await new Promise((resolve) => setTimeout(resolve, 200));
console.log(new URL("../b?x=1", "https://example.com/a/").href);

// The clock starts at 0, and moves only while the code waits.
({ runs, random: Math.random(), now: Date.now() })
`,
  "A host function": `// The page granted this one function.
// There is no DOM, storage or network.
console.log(typeof document, typeof indexedDB);
await fetch("https://example.com/")
  .catch((error) => console.error("fetch:", error.name));

await host.sha256("sandroom")
`,
  Files: `fs.writeFileSync("notes.txt", "kept in memory\\n");
console.log(fs.readdirSync("/workspace"));

fs.readFileSync("notes.txt", "utf8")
`,
  "Out of gas": `// Gas is counted inside built-ins too, and cannot be caught.
try {
  /(a+)+$/.test("a".repeat(50) + "!");
} catch {
  console.log("This is never printed");
}
`,
  "Out of memory": `const hoard = [];
for (;;) hoard.push(new ArrayBuffer(1 << 20));
`,
};
