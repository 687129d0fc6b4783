"""What S3 does and SeaweedFS does not: regions, roles, slowing down, and broken downloads."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.config import Config

from sandroom import StoreError
from sandroom.storage import bucket
from sandroom.storage.bucket import Bucket

LOGIN = {"AccessKeyId": "ROLE", "SecretAccessKey": "made up", "Expiration": "2999-01-01T00:00:00Z"}
SLOW_DOWN = 503, b"<Error><Code>SlowDown</Code></Error>"


@pytest.fixture(autouse=True)
def made_up_keys(monkeypatch):
    for name in [name for name in os.environ if re.search("(?i)^AWS_|_proxy$", name)]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made up")


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's answers in turn: a status, a body, and perhaps another length."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.headers)
        status, body, length, *_ = (*self.server.answers.pop(0), None)
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def aws(monkeypatch):
    def patient(config, real=Config.__init__, **options):
        real(config, **options | {"connect_timeout": 600, "read_timeout": 600})

    # A request that timed out would be sent again, and take the next one's answer.
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(Config, "__init__", patient)
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "sent_to", "region"),
    [
        ("s3://rooms/a", "rooms.s3.amazonaws.com/a", "eu-north-1"),
        ("https://s3.amazonaws.com/rooms", "s3.eu-north-1.amazonaws.com/rooms", "eu-north-1"),
        ("https://s3.us-gov-west-1.amazonaws.com/rooms", None, "us-gov-west-1"),
        ("https://rooms.s3.ap-east-1.amazonaws.com", None, "ap-east-1"),
        ("https://store.example/rooms/a/b", None, "eu-north-1"),
    ],
)
def test_where_requests_go(monkeypatch, url, sent_to, region):
    """The request is signed, and never sent."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://other.example")
    opened = Bucket(url)
    with opened._call("x") as location:
        signed = opened._client.generate_presigned_url("get_object", location)
    assert signed.startswith(f"https://{sent_to}/x?" if sent_to else f"{url}/x?")
    assert f"%2F{region}%2Fs3%2F" in signed


@pytest.mark.parametrize("kind", ["pod identity", "web identity"])
def test_a_pods_role_is_a_login(aws, monkeypatch, tmp_path, kind):
    (token := tmp_path / "token").write_text("made-up")
    if kind == "pod identity":
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", aws.url)
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(token))
        answer = json.dumps(LOGIN | {"Token": "session"})
    else:
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/rooms")
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", aws.url)
        fields = (LOGIN | {"SessionToken": "session"}).items()
        login = "".join(f"<{name}>{value}</{name}>" for name, value in fields)
        result = "AssumeRoleWithWebIdentityResult"
        answer = f"<R><{result}><Credentials>{login}</Credentials></{result}></R>"
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreError, match="no login"):  # half of a pair is a mistake
        Bucket(f"{aws.url}/rooms")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    aws.answers = [(200, answer.encode()), (200, b"data")]
    assert b"".join(Bucket(f"{aws.url}/rooms").read("x")) == b"data"
    assert "Credential=ROLE/" in aws.seen[1]["Authorization"]
    assert aws.seen[1]["X-Amz-Security-Token"] == "session"


def test_an_empty_profile_does_not_lead_to_the_metadata_service(aws, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[profile empty]\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "empty")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", aws.url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    aws.answers = [(404, b"")] * 4
    with pytest.raises(StoreError, match="Unable to locate credentials"):
        list(Bucket(f"{aws.url}/rooms").read("x"))
    assert not aws.seen


def test_a_busy_store_is_asked_again_but_not_for_ever(aws, monkeypatch):
    monkeypatch.setattr(bucket, "_FIRST_PAUSE", 0.001)
    aws.answers = [*[SLOW_DOWN] * 5, (200, b"data"), *[SLOW_DOWN] * 6]
    opened = Bucket(f"{aws.url}/rooms")
    assert b"".join(opened.read("x")) == b"data"
    with pytest.raises(StoreError, match="SlowDown"):
        list(opened.read("x"))
    assert not aws.answers


def test_a_broken_download_goes_on_while_it_gets_further(aws, monkeypatch):
    monkeypatch.setattr(bucket, "_CHUNK", 2)
    aws.answers = [(200, b"abcd", 6), (206, b"ef"), (200, b"ab", 6), (206, b"", 4)]
    opened = Bucket(f"{aws.url}/rooms")
    assert b"".join(opened.read("x")) == b"abcdef"
    with pytest.raises(StoreError, match="The bucket rooms"):
        list(opened.read("x"))
    assert [each["Range"] for each in aws.seen] == [None, "bytes=4-", None, "bytes=2-"]
