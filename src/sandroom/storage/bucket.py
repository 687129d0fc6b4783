"""Objects in an S3-compatible store. Every method blocks."""

import os
import random
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from sandroom.api.errors import ImageError, StoreError

_URL = re.compile(r"(?:(https?://[^/@?#\s]+)/|s3://)([\w.-]+)((?:/[^/?#\s]+)*)/?", re.IGNORECASE)
_AWS_URL = re.compile(
    r"https://(?:([a-z0-9.-]+)\.)?(s3(?:[.-]([a-z]+(?:-[a-z]+)+-\d+))?\.amazonaws\.com)(/.*)?"
)
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# Each of these leads boto3 to a login: a pod's role on EKS, a task's on ECS, or a profile.
_OTHER_LOGINS = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_PROFILE",
)
_CHUNK = 1 << 20
_BUSY_STATUSES = (429, 500, 503)
_BUSY_ATTEMPTS = 6
_FIRST_PAUSE = 0.5  # seconds at most, which double after each attempt


class Location(NamedTuple):
    endpoint: str | None  # None leaves it to boto3, which follows AWS to the bucket's region
    name: str
    prefix: str
    region: str | None  # if the URL has one
    style: str  # whether requests have the name in their path or their host, in boto3's words


def parse_location(url: str) -> Location:
    url, region, style = url.strip(), None, "path"
    if aws := _AWS_URL.fullmatch(url):
        name, host, region, path = aws.groups()
        if name:
            url, style = f"https://{host}/{name}{path or ''}", "virtual"
    if not (match := _URL.fullmatch(url)):
        raise StoreError(
            "SANDROOM_BUCKET is not a bucket's URL.",
            "Write https://HOST/BUCKET[/PREFIX], or for AWS s3://BUCKET[/PREFIX], with no login.",
        )
    endpoint, name, prefix = match.groups()
    prefix = f"{prefix}/".lstrip("/")
    if not endpoint:
        return Location(None, name, prefix, None, "auto")
    return Location(None if aws and not region else endpoint, name, prefix, region, style)


def _keys() -> dict[str, str]:
    """Returns the login's keys as boto3's arguments, or nothing if boto3 is to get one itself."""
    if all(map(os.environ.get, _KEYS)):
        names = filter(os.environ.get, (*_KEYS, "AWS_SESSION_TOKEN"))
        return {name.lower(): os.environ[name].strip() for name in names}
    if any(map(os.environ.get, _KEYS)) or not any(map(os.environ.get, _OTHER_LOGINS)):
        raise StoreError(
            "SANDROOM_BUCKET has no login.",
            f"Set both {' and '.join(_KEYS)}, or else AWS_PROFILE, or give the pod a role.",
        )
    return {}


def _pause_if_busy(attempts: int, response: Any, **_: object) -> float | None:
    """Tells boto3 to try again while the store answers that it is busy, as S3 does while it scales.

    boto3's own count of attempts stays low, so that a store that is down is reported soon.
    """
    if not response or response[0].status_code not in _BUSY_STATUSES or attempts >= _BUSY_ATTEMPTS:
        return None
    return random.uniform(0.5, 1) * _FIRST_PAUSE * 2.0 ** (attempts - 1)


class Bucket:
    def __init__(self, url: str) -> None:
        self._location = parse_location(url)
        self._login = _keys()
        if not find_spec("boto3"):
            raise StoreError(
                "SANDROOM_BUCKET needs boto3.",
                "Install the extra: pip install 'sandroom[cluster]'.",
            )

    @cached_property
    def _client(self) -> Any:
        """The S3 client. Its settings keep boto3 from asking the machine's metadata service."""
        import boto3
        import botocore.session
        from botocore.config import Config

        from sandroom.network.upstream_adapter import http_proxy_for

        location, core = self._location, botocore.session.get_session()
        region = location.region or os.environ.get("AWS_REGION")
        region = region or core.get_config_variable("region") or "us-east-1"
        try:
            proxy = http_proxy_for(location.endpoint or f"https://s3.{region}.amazonaws.com")
        except OSError as error:
            raise StoreError(f"The bucket cannot be reached: {error}.") from None
        config = Config(
            proxies={"http": proxy, "https": proxy} if proxy else {},
            defaults_mode="legacy",
            connect_timeout=3,
            read_timeout=15,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=32,
            signature_version="s3v4",
            s3={"addressing_style": location.style},
            ignore_configured_endpoint_urls=True,
            request_checksum_calculation="when_required",  # which not every store knows
            response_checksum_validation="when_required",
        )
        session = boto3.Session(**self._login, region_name=region, botocore_session=core)
        core.get_component("credential_provider").remove("iam-role")
        client = session.client("s3", endpoint_url=location.endpoint, config=config)
        client.meta.events.register("needs-retry.s3", _pause_if_busy)
        return client

    @contextmanager
    def _call(self, name: str) -> Iterator[dict[str, str]]:
        """Yields the arguments that name an object, and turns boto3's errors into Sandroom's."""
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield {"Bucket": self._location.name, "Key": self._location.prefix + name}
        except (Boto3Error, BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
                raise ImageError(f"The bucket has lost {name:.18}.", "Make it again.") from None
            cause = str(error.__context__ if isinstance(error, Boto3Error) else error)
            bucket = f"{self._location.name} at {self._location.endpoint or 'AWS'}"
            raise StoreError(
                f"The bucket {bucket} failed: {cause.rstrip('.'):.300}.",
                "Try again. If it lasts, check SANDROOM_BUCKET and the login.",
            ) from None

    def write(self, name: str, path: Path) -> None:
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(max_concurrency=4, preferred_transfer_client="classic")
        with self._call(name) as location:
            self._client.upload_file(str(path), **location, Config=config)

    def read(self, name: str) -> Iterator[bytes]:
        """A download that breaks goes on from there, for as long as each attempt gets further."""
        from botocore.exceptions import ResponseStreamingError

        position = 0
        with self._call(name) as location:
            while True:
                start = position
                rest = {"Range": f"bytes={start}-"} if start else {}
                with closing(self._client.get_object(**location, **rest)["Body"]) as body:
                    try:
                        for chunk in body.iter_chunks(_CHUNK):
                            position += len(chunk)
                            yield chunk
                        return
                    except Exception as error:  # boto3 lets some of urllib3's through
                        if position == start:
                            raise ResponseStreamingError(error=error) from None

    def delete(self, name: str) -> None:
        with self._call(name) as location:
            self._client.delete_object(**location)
