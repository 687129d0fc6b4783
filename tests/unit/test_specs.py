"""Mounts, secrets and image steps refuse a mistake where it is made."""

import pytest

import sandroom
from sandroom import Image, Mount, Secret


@pytest.mark.parametrize("target", ["/", "//", "/proc/x", "/data/../dev", "/.sandroom", ""])
def test_bad_targets(target):
    with pytest.raises(sandroom.InvalidRequestError):
        Mount(".", target)


VALUE = "real-value-0123456789"


@pytest.mark.parametrize(
    ("value", "hosts"),
    [("a\r\nX: b", ["a.example"]), ("", ["a.example"]), (VALUE, []), (VALUE, ["*"])],
)
def test_bad_secrets_are_refused_without_showing_the_value(value, hosts):
    with pytest.raises(sandroom.InvalidRequestError) as raised:
        Secret(value, hosts)
    assert VALUE not in str(raised.value)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda image: image.pip("--index-url=x"),
        lambda image: image.pip(3),
        lambda image: image.apt(""),
        lambda image: image.conda("other::jq"),
        lambda image: image.run([]),
        lambda image: image.run("a\0"),
        lambda image: image.run("true", network=["example.com"]),
        lambda image: image.env({"A=": "b"}),
        lambda image: image.env(A=1),
        lambda image: image.copy(""),
        lambda image: image.copy("a", mode=-1),
        lambda image: image.workdir(""),
        lambda image: image.from_registry("Upper/Case"),
        lambda image: image.from_registry("example.com/a", username="alone"),
    ],
)
def test_a_mistake_shows_where_it_is_made(mistake):
    with pytest.raises(sandroom.InvalidRequestError):
        mistake(Image())
