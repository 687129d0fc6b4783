"""One guest on wasmtime, Node, Chromium and workerd: the same results, gas and snapshots."""

import functools
import json
import tomllib
from types import SimpleNamespace

import pytest
from support import FORMATS, PROJECT
from support.isolate_vectors import play
from support.js import HOSTS, application, opened, other_guest, run_node, sealed

from sandroom.api.isolate_specs import read_modules

pytestmark = pytest.mark.family("isolate")

VECTORS = tomllib.loads((PROJECT / "tests/support/isolate_vectors.toml").read_text("utf-8"))
LIBRARIES = {
    "cheerio": """
        const { load } = await import("cheerio"), { isTag } = await import("cheerio/utils");
        const $ = load("<ul><li class=a>x &amp; &eacute;<li>y</ul>");
        return [$("li.a").text(), $("li:last-child").index(), $.html(), typeof isTag];""",
    "lodash": """
        const { default: _ } = await import("lodash");
        const rows = _.range(50).map((n) => ({ n, kind: _.camelCase(`kind-é ${n % 3}`) }));
        return [_.mapValues(_.groupBy(rows, "kind"), (group) => _.sumBy(group, "n")),
          _.template("<%- a %>")({ a: "<&>" }), _.merge({ a: [1] }, { a: [, 2] })];""",
    "marked": r"""
        const { marked } = await import("marked");
        return marked.parse("# T\n\n*a* [b](c) `d`\n\n- [x] e\n\n|f|g|\n|-|-:|\n|1|2|\n");""",
    "zod": """
        const { z } = await import("zod");
        const user = z.object({ mail: z.email(), site: z.url(), age: z.int().min(0).default(3) });
        return [user.parse({ mail: "a@b.test", site: "https://b.test/" }),
          user.safeParse({ mail: "no", site: 1, age: -1 }).error.issues, z.toJSONSchema(user)];""",
}
GRANTS = {"seed": 3, "clock": 60, "functions": {"echo": {"use": "echo"}}}
BEFORE = [
    {"create": GRANTS},
    {"write": "log", "data": "é"},
    {
        "run": """
        var next = ((n) => () => ++n)(0), large = new Uint8Array(1 << 20).fill(7), release;
        var pending = new Promise((resolve) => (release = resolve)).then((text) => text + next());
        fs.mkdirSync("empty"); Math.random(); next()"""
    },
]
AFTER = {
    "run": """
    release("resumed "); fs.appendFileSync("log", "!");
    [await pending, next(), large.at(-1), ...host.echo(fs.readFileSync("log", "utf8")),
      fs.readdirSync("empty").length, Math.random(), Date.now()]"""
}


@pytest.fixture(scope="module", params=HOSTS)
def host(request):
    with HOSTS[request.param]() as player:
        yield SimpleNamespace(name=request.param, play=player)


@functools.cache
def on_wasmtime(steps):
    return json.loads(json.dumps(play(json.loads(steps))))


def part_of(actual, expected):
    """`actual`, without the keys that `expected` does not name."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: part_of(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(part_of, actual, expected))
    return actual


def check_expected(steps, results):
    for step, result in zip(steps, results, strict=True):
        expected = step.get("expect", {})
        if "run" in step and "raised" not in expected:
            expected = {"ok": True} | expected
        assert part_of(result, expected) == expected, (str(step)[:300], result)
        assert ("raised" in result) == ("raised" in expected), result


def check_alike(host, steps):
    results = host.play(steps)
    check_expected(steps, results)
    for step, *pair in zip(steps, results, on_wasmtime(json.dumps(steps)), strict=True):
        ours, theirs = (result | dict.fromkeys(step.get("varies", ())) for result in pair)
        assert ours == theirs, str(step)[:300]


@pytest.mark.parametrize("name", VECTORS)
def test_vectors_on_wasmtime(name):
    check_expected(VECTORS[name], on_wasmtime(json.dumps(VECTORS[name])))


@pytest.mark.parametrize("name", VECTORS)
def test_vectors(host, name):
    check_alike(host, VECTORS[name])


@functools.cache
def library_vector(name):
    code = f"JSON.stringify(await (async () => {{ {LIBRARIES[name]} }})())"
    modules = read_modules({name: application() / "node_modules" / name})
    natively = run_node(f"process.stdout.write({code})")
    return [
        {"create": {"modules": modules, "seed": 1}},
        {"run": code, "expect": {"value": natively}},
    ]


@pytest.mark.parametrize("name", LIBRARIES)
def test_libraries_give_nodes_results(host, name):
    check_alike(host, library_vector(name))


def snapshot_by(player, steps=BEFORE, **options):
    return bytes.fromhex(player([*steps, {"snapshot": options}])[-1]["data"])


def restoring(data, **options):
    return {"restore": data.hex(), "options": GRANTS | options}


def test_snapshots_travel_both_ways(host):
    ours, theirs = snapshot_by(host.play), snapshot_by(play)
    expected = play([restoring(theirs), AFTER])
    assert expected[1]["value"][:5] == ["resumed 2", 3, 7, "é!", 0]
    assert host.play([restoring(theirs), AFTER]) == expected
    assert play([restoring(ours), AFTER]) == expected
    there_and_back = snapshot_by(host.play, [restoring(theirs), AFTER], with_guest=False)
    assert play([restoring(there_and_back), {"run": "next()"}])[1]["value"] == 4


def test_a_snapshot_holds_the_same_on_every_host(host):
    build, guest, index, contents = opened(snapshot_by(play))
    carried = b"" if host.name == "workerd" else guest
    assert guest and opened(snapshot_by(host.play)) == (build, carried, index, contents)


def test_the_stored_sample_of_format_1(host):
    """isolate-v1.wat says what it holds."""
    sample = (FORMATS / "isolate-v1.snapshot").read_bytes()
    files = [{"name": "empty", "size": 0}, {"type": "directory"}, {"size": 4, "modified": 6}]
    steps = [
        restoring(sample) | {"expect": {"raised": "snapshot_unusable"}},
        restoring(sample, trust_guest=True),
        {"run": "", "expect": {"value": 42}},
        {"list": ".", "expect": {"files": files}},
        {"read": "notes/é.txt", "expect": {"data": {"bytes": b"kept".hex()}}},
    ]
    check_expected(steps, on_wasmtime(json.dumps(steps)))
    if host.name == "workerd":  # it cannot compile the guest that a snapshot carries
        assert "cannot compile" in host.play(steps[1:2])[0]["message"]
    else:
        check_expected(steps, host.play(steps))


def test_damaged_snapshots(host):
    good = snapshot_by(play, with_guest=False)
    build, _, index, contents = opened(good)
    damaged = [
        *(b"", b"something else", good[:18], good[:60], good[:-1], good + b"\0"),
        *(good[:at] + bytes([good[at] ^ 2]) + good[at + 1 :] for at in (16, 30, 60, 90, 200)),
        sealed(build, b"", index, contents[:-1]),
        sealed(build, b"", index, contents + b"\0"),
        sealed(build, b"", index, contents + bytes(4 << 20)),
        sealed(build, b"", [], contents),
        *(
            sealed(build, b"", index | change, contents)
            for change in (
                *({"size": size} for size in (0, index["size"] + 1, 1 << 30, 1 << 40)),
                *({"blocks": [number, *index["blocks"][1:]]} for number in (-1, 0.5, 1 << 30)),
                {"files": [*index["files"], ["/a", 1, 0], ["/b", -1, 0]]},
                *({"files": [[path, 0, 0], *index["files"]]} for path in ("/a/../b", "a", "/a/")),
            )
        ),
    ]
    limits, refused = {"memory": "2MiB", "disk": "64KiB"}, {"raised": "snapshot_unusable"}
    steps = [restoring(data, limits=limits) | {"expect": refused} for data in damaged]
    check_alike(host, [*steps, restoring(sealed(build, b"", index, contents), limits=limits)])


def test_a_snapshot_of_nonsense_crashes_only_the_guest(host):
    build, _, index, contents = opened(snapshot_by(play, with_guest=False))
    steps = [
        restoring(sealed(build, b"", index, b"\xff" * len(contents)), limits={"gas": 10**7}),
        {"run": "1", "varies": ["error"], "expect": {"ok": False, "state_lost": True}},
        {"run": "1", "expect": {"value": 1}},
    ]
    check_alike(host, steps)


def test_snapshots_of_other_builds(host):
    own, _, index, contents = opened(snapshot_by(play, with_guest=False))

    def outcome(mark, carried=True, **options):
        build, guest = other_guest(mark)
        data = sealed(build, guest * carried, index, contents.replace(own, build))
        restored, *_ = host.play([step := restoring(data, **options)])
        return restored.get("message") or host.play([step, AFTER])[1]["value"][0]

    outcomes = {
        "does not carry it": outcome(b"released", carried=False),
        "does not know": outcome(b"unknown"),
        "resumed 2": outcome(b"unknown", trust_guest=True),
        "resumed": outcome(b"released"),
    }
    for expected, found in outcomes.items():
        assert ("cannot compile" if host.name == "workerd" else expected) in found
