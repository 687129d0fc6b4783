// Seeded calls of Intl and every method that takes a locale. Node and an isolate each run this file.
// It gives a row for each: the method, its arguments as text, and the answer or what it threw.
function localeCalls(rounds) {
  let state = 1;
  const below = (count) => (state = (state * 48271) % 2147483647) % count;
  const pick = (...choices) => choices[below(choices.length)];
  const some = (choices) => {
    const kept = Object.entries(choices).filter(() => below(5) < 2);
    return Object.fromEntries(kept.map(([name, values]) => [name, pick(...values)]));
  };
  const rarely = (...choices) => (below(12) ? undefined : pick(...choices));
  const tags = `ar cs da de-DE de-AT de-CH el en-US en-AU en-CA en-GB en-IE en-IN en-NZ en-SG en-ZA es
    es-AR es-MX es-US fi fr-FR fr-CA he hi hu id it ja-JP ko nb nl pl pt-BR pt-PT ro ru sv tr uk vi
    zh-CN zh-TW`.split(/\s+/);
  let tag;
  const locale = () =>
    rarely("lt", "th", "ar-EG", "en-US-u-nu-arab", ["ja", "en"], ["en-us", "de"], "en_US", []) ??
    pick(tag, tag, tag, undefined);
  const widths = ["long", "short", "narrow"];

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
    currency: rarely("CHF", "KWD", "ZZZ") ?? pick("USD", "EUR", "GBP", "JPY", "INR", "CAD", "AUD"),
    ...rarely({ maximumSignificantDigits: 2 }, { signDisplay: "always" }),
  });
  const rarerNumberOptions = () =>
    pick(
      some({ notation: ["compact", "compact", "scientific"], compactDisplay: ["long"] }),
      { style: "unit", unit: pick("byte", "day", "kilometer-per-hour", "percent"), unitDisplay: pick(...widths) },
      { style: "currency", currency: "USD", ...some({ currencyDisplay: ["name", "code"], currencySign: ["accounting"] }) },
    );

  const date = () => new Date(rarely(NaN, 0, -6.2e13, -7e13, 8e15, -1.3e13) ?? below(2e9) * 850);
  const digits = ["numeric", "2-digit"];
  const styles = ["full", "long", "medium", "short"];
  const month = [...digits, ...widths];
  const zones = ["UTC", "Asia/Tokyo", "america/new_york", "Europe/London", "Asia/Kolkata", "Australia/Lord_Howe"];
  const day = () => some({ weekday: ["long", "short"], year: digits, month, day: digits });
  const wholeDay = () => ({ month: pick(...month), day: pick(...digits), ...day() });
  const time = () => ({ hour: pick(...digits), ...some({ minute: digits, second: digits }) });
  const anyDateOptions = () => ({
    ...pick(
      {},
      day(),
      time(),
      wholeDay(),
      { ...pick(day(), wholeDay()), ...time() },
      some({ dateStyle: styles, timeStyle: styles }),
      { dateStyle: pick(...styles), timeStyle: pick(...styles) },
    ),
    // Not hour12, which Node 20 reads in another way than the standard and later versions do.
    ...some({ hourCycle: ["h11", "h12", "h23", "h24"], timeZone: zones }),
    ...rarely({ timeZoneName: "short" }, { timeZoneName: "long" }, { timeZoneName: "longOffset" }),
    ...rarely({ era: "long" }, { minute: "numeric" }, { fractionalSecondDigits: 2 }),
  });

  // Some builds of Node have CLDR 48.0, which is wrong about Korean's AM and an hour with a zone.
  function dateOptions() {
    const options = anyDateOptions();
    if (tag === "ko") options.hourCycle = "h23";
    if (options.hour && options.timeZoneName) options.minute = "2-digit";
    return options;
  }

  const ascii = Array.from({ length: 128 }, (_, code) => String.fromCharCode(code));
  const marks = Array.from({ length: 64 }, (_, code) => `o${String.fromCharCode(0x300 + code)}`);
  const alphabets = [ascii, marks, "aAbB", "0019a.", "oOøØóöőǿơộ", "lLłŁdđĐ", "eéÉèêẽệę", "–—¡¿§°©®£¥€_+$0", "aßæ語😀٣1iİΣ", "еёЁийЙґa", "あアかがーゝっ亜", "重庆中文a"];
  const toSort = [..."aAáàâäåăąæbcCčćçdđeéęğhiIıİłnñńoóôöőøơřsšşśșßtþuüưwyzZžźżяЯαאبक가あ1_ ", "aa", "ch", "cs", "dz", "ll"];
  const word = (letters) => Array.from({ length: below(4) }, () => pick(...letters)).join("");
  const sensitivity = ["base", "accent", "case", "variant"];
  const compareOptions = () => ({
    ...some({ numeric: [true, false], sensitivity }),
    ...some({ caseFirst: ["upper", "lower"], ignorePunctuation: [true] }),
  });

  const rows = [];
  function record(name, values, work) {
    const shown = JSON.stringify(values, (_, value) => (typeof value === "bigint" ? `${value}n` : value));
    try {
      rows.push([name, shown, work()]);
    } catch (error) {
      rows.push([name, shown, { threw: error.name }]);
    }
  }
  const call = (subject, method, ...values) =>
    record(method, [subject, ...values], () => subject[method](...values));
  const use = (name, options, method, ...values) =>
    record(`${name}.${method}`, [tag, options, ...values], () => new Intl[name](tag, options)[method](...values));

  for (tag of tags) record("sort", [tag], () => toSort.toSorted(new Intl.Collator(tag).compare).join());
  for (let round = 0; round < rounds; round++) {
    tag = tags[Math.floor((round * tags.length) / rounds)];
    use("NumberFormat", rarerNumberOptions(), "formatToParts", number());
    use("DateTimeFormat", dateOptions(), "formatToParts", date());
    use("PluralRules", some({ type: ["ordinal"] }), "select", pick(below(30), number()));
    use("RelativeTimeFormat", some({ numeric: ["auto"], style: widths }), "format", pick(below(5) - 2, number()), pick("day", "hours", "year"));
    use("ListFormat", some({ type: ["disjunction", "unit"], style: widths }), "format", ["a", "Isabel", "b"].slice(0, below(4)));
    use("Collator", compareOptions(), "compare", pick(...toSort) + word("aA1"), pick(...toSort));
    const letters = pick(...alphabets);
    call(pick(number(), BigInt(below(1e9)) ** 3n), "toLocaleString", locale(), numberOptions());
    call(pick([number(), null, tag === "ko" || date(), "a"], Float64Array.of(number(), 1e4)), "toLocaleString", locale());
    for (const method of ["toLocaleString", "toLocaleDateString", "toLocaleTimeString"]) {
      call(date(), method, locale(), dateOptions());
    }
    call(word(letters), "localeCompare", word(letters), locale(), compareOptions());
    call(word(letters), "localeCompare", word(letters));
    call(word("iIİıßΣάa"), pick("toLocaleUpperCase", "toLocaleLowerCase"), locale());
  }
  return rows;
}
