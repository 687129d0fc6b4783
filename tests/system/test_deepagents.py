from support.extras import WithExtras


def test_langchains_own_checks_and_a_real_agent(tmp_path):
    extra = WithExtras(tmp_path)
    options = ["-p", "pytest_asyncio.plugin", "--asyncio-mode=auto"]
    passed = extra.passed("deepagents_checks.py", *options)
    ours = {name for name in passed if name.startswith("test_ours_")}
    assert (len(passed - ours), len(ours)) == (86, 2)
    assert extra.run_example("RoomBackend") == "42\n\n"
