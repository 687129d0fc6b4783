from support import need
from support.extras import WithExtras
from support.images import busybox_layer, entry, layout, tar


def test_sessions_resumes_and_a_real_agent(tmp_path):
    need("useradd")
    layout(tmp_path / "busybox", busybox_layer(), tar(entry("tmp/", mode=0o1777)))
    assert len(WithExtras(tmp_path).passed("openai_agents_checks.py", "-p", "anyio")) == 10
