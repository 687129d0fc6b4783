from support import cli


def test_flags_add_to_a_policy(tmp_path, servers):
    first, second = servers.start(), servers.start()
    (tmp_path / "key").write_text("real-value\r\n", encoding="utf-8-sig")
    (tmp_path / "p.toml").write_text(
        f"[limits]\ntimeout = 0.001\n[network]\nallow = ['{first.rule}']\n"
        f"[secrets.KEY]\nfile = 'key'\nhosts = ['{first.rule}']\n"
        "[functions.root]\ncall = 'math:sqrt'"
    )
    flags = ["--policy", tmp_path / "p.toml", "--timeout", "1m", "--allow", second.rule]
    done = cli(
        "exec", *flags, "sh", "-c", f'curl -s -H "X: $KEY" {first.url} {second.url}; host root 9'
    )
    assert done.stdout == "hellohello3.0\n" and first.requests[0].headers["X"] == "real-value"
