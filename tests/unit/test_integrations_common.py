"""What the frameworks' adapters share."""

import subprocess

import pytest

from sandroom import InvalidRequestError, Limits
from sandroom.api.errors import ForbiddenError
from sandroom.api.results import Denial, Result
from sandroom.api.tenants import TenantPolicy
from sandroom.integrations.common import eval_limits, eval_options, merge_stderr, with_notes


def granted(limits, ceilings):
    policy = TenantPolicy(limits=ceilings)
    return policy.fit_limits(limits, limits.resolve(), counts_gas=False).resolve()


def test_the_defaults_come_down_to_a_tenants_ceilings_and_a_stated_amount_does_not():
    quota = granted(eval_limits(), Limits(memory="1GiB", cpus=1))
    assert (quota.memory, quota.cpus, quota.disk, quota.idle) == (1 << 30, 1, 10 << 30, None)
    with pytest.raises(ForbiddenError, match=r"limits\.memory"):
        granted(eval_limits(Limits(memory="2GiB")), Limits(memory="1GiB"))


@pytest.mark.parametrize("text", ["up to", "up to ", "up to 1", "up to up to 1g", "upto 1g"])
def test_a_flexible_limit_is_checked_like_any_other(text):
    with pytest.raises(InvalidRequestError, match=r"limits\.memory"):
        Limits(memory=text)


def test_stated_options_lie_over_a_policys(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(
        'wall = "gvisor"\nimage = "a"\n[limits]\nmemory = "1g"\ncpus = 1\n[env]\nA = "1"\nB = "1"'
    )
    options = eval_options(policy, wall=None, image="b", limits=Limits(cpus=2), env={"B": "2"})
    assert (options["wall"], options["image"]) == ("gvisor", "b")
    assert options["env"] == {"A": "1", "B": "2"}
    quota = options["limits"].resolve()
    assert (quota.memory, quota.cpus, quota.timeout, quota.lifetime) == (1 << 30, 2, None, None)
    with pytest.raises(InvalidRequestError, match="no option 'walls'"):
        eval_options(walls=None)


def test_sudo_follows_the_image_unless_a_policy_says_otherwise(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("sudo = false")
    assert (eval_options()["sudo"], eval_options(policy)["sudo"]) == ("sudoers", False)


def test_merged_output_keeps_its_order_and_the_exit_code():
    code = "echo a; echo b >&2; echo c; exit 3"
    for argv in (["sh", "-c", merge_stderr(code)], merge_stderr(["sh", "-c", code])):
        done = subprocess.run(argv, capture_output=True)
        assert (done.stdout, done.stderr, done.returncode) == (b"a\nb\nc\n", b"", 3)


def test_a_model_is_told_what_the_room_did():
    assert with_notes("out", Result(exit_code=137, stopped_by="timeout")) == "out"
    stopped = Result(exit_code=137, stopped_by="memory", denials=[Denial("a.test", "No a.test.")])
    assert with_notes("out", stopped).splitlines() == [
        "out",
        "sandroom: No a.test.",
        "sandroom: The command was stopped at the room's memory limit.",
    ]
