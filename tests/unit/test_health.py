"""HEALTHCHECK and STOPSIGNAL: how they are read and stored, and when a check gives up."""

import json
import signal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PROJECT

from sandroom.api.images import HealthCheck, ImageConfig
from sandroom.images import oci
from sandroom.images.dockerfile import syntax
from sandroom.images.dockerfile.healthcheck import parse_duration, parse_healthcheck
from sandroom.images.dockerfile.words import Malformed
from sandroom.images.health import HealthSchedule, probe_command
from sandroom.images.signals import signal_number
from sandroom.storage.catalog import Record

CHECK = HealthCheck(
    test=("CMD-SHELL", "/app --check"),
    interval=90,
    timeout=0.5,
    start_period=10,
    start_interval=1,
    retries=5,
)


def parsed(text):
    return parse_healthcheck(syntax.parse(f"FROM a\nHEALTHCHECK {text}".encode(), "").stages[0][1])


def test_a_dockerfile_an_imported_image_and_the_stored_sample_agree():
    flags = "--interval=1m30s --timeout=500ms --start-period='10s' --start-interval=1s --retries=5"
    assert parsed(f"{flags} cmd /app --check") == CHECK
    times = {"Interval": 90e9, "Timeout": 5e8, "StartPeriod": 10e9, "StartInterval": 1e9}
    stated = {"Test": CHECK.test, "Retries": 5, **{name: int(n) for name, n in times.items()}}
    config = {"Cmd": ["/app"], "Healthcheck": stated, "StopSignal": "SIGQUIT"}
    data = json.dumps({"rootfs": {}, "config": config}).encode()
    imported, _ = oci.read_config(data, None, 0, "amd64", "it")
    assert imported == ImageConfig(cmd=("/app",), healthcheck=CHECK, stop_signal="SIGQUIT")
    for version in (1, 3):  # each is written as it was, so its id stays
        sample = (PROJECT / f"tests/formats/image-v{version}.json").read_bytes()
        record = msgspec.json.decode(sample, type=Record)
        assert json.loads(record.encoded()) == json.loads(sample)
    assert record.contents.config == imported


@pytest.mark.parametrize(
    ("text", "argv"),
    [('CMD ["a", "b c"]', ["a", "b c"]), ("CMD [ a ]", ["bash", "-c", "[ a ]"]), ("none", None)],
)
def test_the_forms_of_a_check(text, argv):
    assert probe_command(ImageConfig(shell=("bash", "-c"), healthcheck=parsed(text))) == argv


@pytest.mark.parametrize(
    "text",
    [
        *("CMD", "CMD []", "NONE more", "curl localhost"),
        *(f"--{flag} CMD a" for flag in ("interval=30", "timeout=-1s", "timeout=1ns", "retries=x")),
    ],
)
def test_a_malformed_check_is_refused(text):
    with pytest.raises(Malformed):
        parsed(text)


@given(
    st.integers(0, 99), st.integers(0, 99), st.integers(0, 9999), st.text("0.1hmsn+- ", max_size=8)
)
def test_durations(hours, minutes, milliseconds, noise):
    seconds = hours * 3600 + minutes * 60 + milliseconds / 1000
    assert parse_duration(f"{hours}h{minutes}m{milliseconds}ms") == pytest.approx(seconds)
    assert (parse_duration(noise) or 0) >= 0


def test_signal_names():
    for known in signal.Signals:
        assert signal_number(known.name) == signal_number(known.name[3:].lower()) == known
    assert [*map(signal_number, ("3", "SIGRTMIN+3", "0", "65", ""))] == [3, 37, None, None, None]


def probes(takes, **check):
    """Gives the start of each probe of a service that never gets well."""
    schedule, starts = HealthSchedule(HealthCheck(test=(), **check)), [0.0]
    while (pause := schedule.after_failure(starts[-1], starts[-1] + takes)) is not None:
        starts.append(starts[-1] + takes + pause)
    return starts


@pytest.mark.parametrize(
    ("check", "gives_up"),
    [
        ({}, 90),
        ({"interval": 2, "retries": 1}, 2),
        ({"interval": 1, "retries": 2, "start_period": 60}, 66),
        ({"interval": 10, "retries": 1, "start_period": 5, "start_interval": 0.25}, 5.25),
    ],
)
def test_it_probes_early_and_gives_up_when_docker_would(check, gives_up):
    starts = probes(0.001, **check)
    assert gives_up <= starts[-1] < gives_up + 0.1
    assert next(start for start in starts if start >= 0.1) < 0.12
    assert len(starts) < 2 * gives_up + 70


def test_a_slow_probe_leaves_the_service_half_of_the_time():
    assert probes(4)[:3] == [0, 8, 16]
