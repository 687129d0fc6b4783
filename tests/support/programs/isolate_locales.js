// Seeded calls of every method that takes a locale. Node and an isolate each run this file.
// It gives a row for each: the method, its arguments as text, and the answer, or null if it threw.
function localeCalls(rounds) {
  let state = 1;
  const below = (count) => (state = (state * 48271) % 2147483647) % count;
  const pick = (...choices) => choices[below(choices.length)];
  const some = (choices) => {
    const kept = Object.entries(choices).filter(() => below(5) < 2);
    return Object.fromEntries(kept.map(([name, values]) => [name, pick(...values)]));
  };
  const rarely = (...choices) => (below(12) ? undefined : pick(...choices));
  const locale = () =>
    rarely("de-DE", "sv", "tr", "lt", "el", "en-GB", "en-US-u-nu-arab", ["ja", "en"], "en_US", null) ??
    pick(undefined, "en", "en-US", ["en-us", "de"], []);

  const number = () =>
    rarely(0, -0, NaN, Infinity, -Infinity, 1e21, 5e-324, 1.7e308, 1.005, 999.9995, -0.0001) ??
    (pick(1, -1) * below(1e9)) / 10 ** below(13);
  const numberOptions = () => ({
    ...some({
      style: ["decimal", "percent", "currency"],
      useGrouping: [true, false],
      minimumIntegerDigits: [1, 2, 5],
      minimumFractionDigits: [0, 1, 2, 4],
      maximumFractionDigits: [0, 1, 2, 6, 20],
    }),
    currency: rarely("CHF") ?? pick("USD", "EUR", "GBP", "JPY", "INR", "CAD", "AUD", undefined),
    ...rarely({ notation: "compact" }, { maximumSignificantDigits: 2 }, { signDisplay: "always" }),
  });

  const date = () => new Date(rarely(NaN, 0, -6.2e13, -7e13, 8e15, -1.3e13) ?? below(2e9) * 1500);
  const digits = ["numeric", "2-digit"];
  const styles = ["full", "long", "medium", "short"];
  const month = [...digits, "long", "short"];
  const day = () => some({ weekday: ["long", "short"], year: digits, month, day: digits });
  const wholeDay = () => ({ month: pick(...month), day: pick(...digits), ...day() });
  const time = () => ({ hour: pick(...digits), ...some({ minute: digits, second: digits }) });
  const dateOptions = () => ({
    ...pick(
      {},
      day(),
      time(),
      wholeDay(),
      { ...pick(day(), wholeDay()), ...time() },
      some({ dateStyle: styles, timeStyle: styles }),
      { dateStyle: pick(...styles), timeStyle: pick(...styles) },
    ),
    ...some({ hour12: [true, false], timeZone: ["UTC", "utc", "Etc/UTC", "GMT"] }),
    ...rarely({ timeZone: "Asia/Tokyo" }, { timeZoneName: "short" }, { era: "long" }, { minute: "numeric" }),
  });

  const ascii = Array.from({ length: 128 }, (_, code) => String.fromCharCode(code));
  const marks = Array.from({ length: 64 }, (_, code) => `o${String.fromCharCode(0x300 + code)}`);
  const alphabets = [ascii, marks, "aAbB", "0019a.", "oOøØóöőǿơộ", "lLłŁdđĐ", "eéÉèêẽệę", "–—¡¿§°©®£¥€_+$0", "aßæ語😀٣1iİΣ"];
  const word = (letters) => Array.from({ length: below(4) }, () => pick(...letters)).join("");
  const sensitivity = ["base", "accent", "case", "variant"];
  const compareOptions = () => ({
    ...some({ numeric: [true, false], sensitivity }),
    ...rarely({ caseFirst: "upper" }, { ignorePunctuation: true }),
  });

  const rows = [];
  function call(subject, method, ...values) {
    let answer = null;
    try {
      answer = subject[method](...values);
    } catch {}
    const shown = JSON.stringify([typeof subject === "bigint" ? `${subject}n` : subject, ...values]);
    rows.push([method, shown, answer]);
  }
  for (let round = 0; round < rounds; round++) {
    const letters = pick(...alphabets);
    call(pick(number(), BigInt(below(1e9)) ** 3n), "toLocaleString", locale(), numberOptions());
    call(pick([number(), null, date(), "a"], Float64Array.of(number(), 1e4)), "toLocaleString", locale());
    for (const method of ["toLocaleString", "toLocaleDateString", "toLocaleTimeString"]) {
      call(date(), method, locale(), dateOptions());
    }
    call(word(letters), "localeCompare", word(letters), locale(), compareOptions());
    call(word(letters), "localeCompare", word(letters));
    call(word("iIİıßΣάa"), pick("toLocaleUpperCase", "toLocaleLowerCase"), locale());
  }
  return rows;
}
