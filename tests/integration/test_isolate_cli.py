"""sandroom run script.js"""

import pytest
from support import cli, need

pytestmark = pytest.mark.family("isolate")


@pytest.fixture
def script(tmp_path):
    def run(source, *flags, name="script.js", arguments=()):
        (tmp_path / name).write_bytes(source if isinstance(source, bytes) else source.encode())
        return cli("run", *flags, name, *arguments, cwd=tmp_path)

    return run


@pytest.mark.parametrize("name", ["a.js", "A.JS", "a.mjs"])
def test_streams_arguments_and_errors_however_it_was_saved(script, name):
    source = (
        "\ufeff#!/usr/bin/env node\r\nconsole.log(process.argv.slice(2));\r\nawait 1;\r\nnull.x"
    )
    done = script(source, name=name, arguments=["語", "'"])
    assert (done.returncode, done.stdout) == (1, "[ '語', \"'\" ]\n")
    assert done.stderr.startswith("TypeError") and f"{name}:4" in done.stderr


def test_a_commonjs_script_is_the_main_module(script):
    assert (
        script("module.exports = 1; if (require.main === module) process.exit(7)").returncode == 7
    )


@pytest.mark.parametrize(
    ("source", "flags", "code", "words"),
    [
        ("for (;;);", ["--gas", "1000000"], 137, "raise --gas"),
        ("for (;;);", ["--timeout", "0.5"], 124, "raise --timeout"),
        ("new Uint8Array(9e6)", ["--memory", "1MiB"], 137, "raise --memory"),
        ("console.log('x'.repeat(99))", ["--output", "10"], 0, "raise --output"),
        ("import 'node:os'", [], 1, "with --module"),
        ("1", ["--mount", "."], 125, "no mounts"),
        ("1", ["--module", "gone.js"], 125, "gone.js"),
        ("1".encode("utf-16"), [], 125, "UTF-8"),
    ],
)
def test_limits_and_mistakes(script, source, flags, code, words):
    done = script(source, *flags)
    assert done.returncode == code and words in done.stderr, done.stderr


def test_modules_files_and_results(script, tmp_path):
    (tmp_path / "shout.js").write_text("export const shout = (text) => text.toUpperCase()")
    (tmp_path / "in.txt").write_text("hi")
    source = """import { shout } from "./shout.js"; import fs from "node:fs";
        fs.writeFileSync("out.txt", shout(fs.readFileSync("in.txt", "utf8")))"""
    assert script(source, "--module", "shout.js", "-f", "in.txt", "--out", "out").returncode == 0
    assert [(p.name, p.read_text()) for p in (tmp_path / "out").iterdir()] == [("out.txt", "HI")]


@pytest.mark.parametrize(
    ("granted", "imported"),
    [
        ("app/lib/deep/a.js", "./lib/deep/a.js"),
        ("app/lib/deep/a.js", "a.js"),
        ("app/lib/deep", "./lib/deep/a.js"),
        ("app", "./lib/deep/a.js"),
        ("shared/a.js", "../shared/a.js"),
        ("app/node_modules/@scope/pack", "@scope/pack/a.js"),
        ("named=shared/a.js", "named"),
    ],
)
def test_a_module_is_found_as_the_script_names_it(script, tmp_path, granted, imported):
    for folder in ("app/lib/deep", "shared", "app/node_modules/@scope/pack"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.js").write_text("console.log('found')")
    done = script(f"import '{imported}'", "--module", granted, name="app/main.js")
    assert done.stdout == "found\n", done.stderr


def test_the_clock_is_real_unless_flags_or_a_policy_fix_it(script, tmp_path):
    source = "console.log(Date.now(), Math.random())"
    (tmp_path / "p.toml").write_text("seed = 1\nclock = 1970-01-01T00:00:05Z")
    fixed = script(source, "--seed", "1", "--clock", "5").stdout
    assert fixed.startswith("5000 ") and script(source, "--policy", "p.toml").stdout == fixed
    assert int(script(source).stdout.split()[0]) > 1.7e12


def test_another_wall_runs_it_on_node(script):
    need("node")
    source = "console.log(typeof process.versions)"
    assert script(source).stdout == "undefined\n"
    assert script(source, "--wall", "container").stdout == "object\n"
