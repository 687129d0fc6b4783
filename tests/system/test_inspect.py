from support import need
from support.extras import WithExtras


def test_inspects_own_checks_and_real_evals(tmp_path):
    need("adduser", "ps")
    extra = WithExtras(tmp_path)
    passed = extra.passed("inspect_checks.py", "-p", "anyio")
    ours = {name for name in passed if name.startswith("test_ours_")}
    assert (len(passed - ours), len(ours)) == (50, 12)
    extra.run_example("inspect_ai")
