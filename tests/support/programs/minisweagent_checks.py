"""RoomEnvironment under the real mini-swe-agent. test_minisweagent.py runs this."""

import gc
import json
import platform
import sys
from pathlib import Path

import pytest
from minisweagent.environments import get_environment
from minisweagent.exceptions import Submitted
from minisweagent.models.test_models import make_output

import sandroom
from sandroom import InvalidRequestError, RoomClosedError
from sandroom.api.operations.rooms import ListRooms
from sandroom.sdk.transport.routing import call_now

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import eventually, images

CLASS = "sandroom.integrations.minisweagent.RoomEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def environment(**keys):
    return get_environment({"environment_class": CLASS, "timeout": 600} | keys)


def test_commands_answer_as_in_docker(tmp_path, monkeypatch):
    (policy := tmp_path / "policy.toml").write_text('[limits]\noutput = "4KiB"\ndisk = "64MiB"')
    for name in ("FORWARDED", "BOTH", "PRIVATE"):
        monkeypatch.setenv(name, "made-up")
    env = environment(
        policy=str(policy),
        env={"BOTH": "stated"},
        forward_env=["FORWARDED", "BOTH", "UNSET"],
        run_args=["--rm", "--memory=256m", "--network", "none"],
    )

    def run(command, **options):
        return env.execute({"command": command}, **options)

    enforced = env.room.enforced
    assert (enforced.memory, enforced.lifetime, enforced.idle) == (256 << 20, 7200, None)
    expected = {"output": "a\nb\nc\n", "returncode": 3, "exception_info": ""}
    assert run("echo a; echo b >&2; echo c; exit 3") == expected
    assert run("echo $FORWARDED $BOTH $PRIVATE $PWD")["output"] == "made-up stated /workspace\n"
    assert run("pwd", cwd="/tmp")["output"] == "/tmp\n"
    assert "missing rule is 'index.example'" in run("getent ahosts index.example")["output"]
    stopped = run("sleep 600", timeout=0.05)
    assert (stopped["returncode"], stopped["extra"]["exception_type"]) == (-1, "TimeoutExpired")
    assert run("echo \0")["returncode"] == run("true", cwd="/missing")["returncode"] == -1

    assert run(f"{SUBMIT}; false")["returncode"] == 1 and run(f"echo no; {SUBMIT}")
    assert "cut after 4096 bytes" in run(f"{SUBMIT}; seq 9000")["exception_info"]
    with pytest.raises(Submitted) as submitted:
        run(rf"echo; {SUBMIT}; getent ahosts index.example; printf 'patch\r\n'")
    assert submitted.value.messages[0]["extra"]["submission"] == "patch\r\n"

    variables = env.get_template_vars(task="t")
    assert variables.keys() >= {*platform.uname()._asdict(), "task", "cwd"}
    assert variables["node"] == run("uname -n")["output"].strip() != platform.node()
    assert variables["system"] == "Linux"
    assert "made-up" not in json.dumps([variables, env.serialize()])
    env.cleanup()
    with pytest.raises(RoomClosedError):
        run("true")


def test_a_room_closes_with_its_environment():
    room = environment().room
    gc.collect()
    eventually(lambda: room.state == "closed")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cwd": "/testbed"}, "names no image"),
        ({"run_args": ["--privileged"]}, "--privileged"),
        ({"run_args": ["--network", "host"]}, "--network"),
        ({"image": "not-stored"}, "SANDROOM_REGISTRY"),
        ({"polcy": "policy.toml"}, "polcy"),
    ],
)
def test_what_cannot_be_honoured_is_named(keys, cause):
    with pytest.raises((InvalidRequestError, ValueError), match=cause):
        environment(**keys)


def test_the_swe_bench_runner_gives_each_instance_its_own_image(tmp_path, monkeypatch):
    from minisweagent.run.benchmarks.swebench import app

    monkeypatch.setattr(images, "debian_program", lambda *_: Path("docker-registry").resolve())
    system = Path("system.tar").read_bytes()
    steps = [
        "echo edited >> name",
        f"until [ -e /started ]; do sleep .1; done; {SUBMIT}; cat name /started",
    ]
    outputs = [make_output("", [{"command": step}], cost=0) for step in steps]
    config = {
        "model": {"model_name": "scripted", "model_class": "deterministic", "outputs": outputs}
    }
    (tmp_path / "scripted.yaml").write_text(json.dumps(config))
    with images.registry(tmp_path / "registry") as address:
        for name, repository in [
            ("one", "team/one"),
            ("two", "swebench/sweb.eval.x86_64.b_1776_two"),
        ]:
            blobs = images.Blobs()
            files = images.tar(images.entry("testbed/name", f"{name}\n"))
            entrypoint = ["sh", "-c", 'echo "$@" > /s; mv /s /started; exec "$@"', "sh"]
            blobs.push(
                address, repository, "latest", blobs.image(system, files, Entrypoint=entrypoint)
            )
        stated = {"a__one": f"{address}/team/one", "b__two": None, "c__none": f"{address}/absent"}
        (tmp_path / "data").mkdir()
        with open(tmp_path / "data/test.jsonl", "w") as data:
            for instance, image in stated.items():
                row = {"instance_id": instance, "problem_statement": "Fix it.", "image_name": image}
                print(json.dumps(row), file=data)
        sandroom.shutdown()  # so that the next engine reads the setting
        monkeypatch.setenv("SANDROOM_REGISTRY", address)
        arguments = f"--subset {tmp_path}/data --split test -w 3 -o {tmp_path}/out -c swebench.yaml"
        arguments += f" -c {tmp_path}/scripted.yaml -c environment.image=host"
        app([*arguments.split(), "--environment-class", CLASS], standalone_mode=False)
    predictions = json.loads((tmp_path / "out/preds.json").read_text())
    assert {name: found["model_patch"] for name, found in predictions.items()} == {
        "a__one": "one\nedited\nsleep 2h\n",
        "b__two": "two\nedited\nsleep 2h\n",
        "c__none": "",
    }
    assert "NotFoundError" in next((tmp_path / "out").glob("exit_statuses*")).read_text()
    trajectory = json.loads((tmp_path / "out/a__one/a__one.traj.json").read_text())
    assert trajectory["info"]["config"]["environment"]["image"] == stated["a__one"]
    eventually(lambda: all(info.kept for info in call_now(None, ListRooms())))
