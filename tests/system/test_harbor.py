"""Harbor's own runner and agents, on tasks in Terminal-Bench's manner."""

from support.extras import WithExtras
from support.harbor_tasks import write_site, write_tasks


def test_harbors_runner_and_the_environments_calls(tmp_path):
    extras = WithExtras(tmp_path)
    write_tasks(tmp_path / "tasks")
    write_site(tmp_path / "site")
    assert len(extras.passed("harbor_checks.py", "-p", "anyio")) == 12
