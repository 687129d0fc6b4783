"""Objects in an S3-compatible store. Every method blocks."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sandroom.api.errors import ImageError, StoreError

_URL = re.compile(r"(https?://[^/@?#\s]+)/([\w.-]+)((?:/[^/?#\s]+)*)/?", re.IGNORECASE)
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_CHUNK = 1 << 20


class Bucket:
    def __init__(self, url: str) -> None:
        if not (match := _URL.fullmatch(url.strip())):
            raise StoreError(
                "SANDROOM_BUCKET is not a bucket's URL.",
                f"Write https://HOST/BUCKET[/PREFIX], with the login in {' and '.join(_KEYS)}.",
            )
        if not all(map(os.environ.get, _KEYS)):
            raise StoreError("SANDROOM_BUCKET has no login.", f"Set {' and '.join(_KEYS)}.")
        if not find_spec("boto3"):
            raise StoreError(
                "SANDROOM_BUCKET needs boto3.",
                "Install the extra: pip install 'sandroom[cluster]'.",
            )
        self._endpoint, self._name, prefix = match.groups()
        self._prefix = f"{prefix}/".lstrip("/")
        self._login = {name.lower(): os.environ[name].strip() for name in _KEYS}

    @cached_property
    def _client(self) -> Any:
        """The S3 client. Every setting is explicit, so that boto3 asks no metadata service."""
        import boto3
        from botocore.config import Config

        config = Config(
            defaults_mode="legacy",
            connect_timeout=3,
            read_timeout=15,
            retries={"mode": "standard", "total_max_attempts": 2},
            max_pool_connections=32,
            signature_version="s3v4",
            s3={"addressing_style": "path"},
            request_checksum_calculation="when_required",  # which not every store knows
            response_checksum_validation="when_required",
        )
        return boto3.Session(
            **self._login,
            aws_session_token=os.environ.get("AWS_SESSION_TOKEN") or None,
            region_name=os.environ.get("AWS_REGION") or "us-east-1",
        ).client("s3", endpoint_url=self._endpoint, config=config)

    @contextmanager
    def _call(self, name: str) -> Iterator[dict[str, str]]:
        """Yields the arguments that name an object, and turns boto3's errors into Sandroom's."""
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield {"Bucket": self._name, "Key": self._prefix + name}
        except (Boto3Error, BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
                raise ImageError(f"The bucket has lost {name:.18}.", "Make it again.") from None
            cause = str(error.__context__ if isinstance(error, Boto3Error) else error)
            raise StoreError(
                f"The bucket {self._name} at {self._endpoint} failed: {cause.rstrip('.'):.300}.",
                f"Try again. If it lasts, check SANDROOM_BUCKET, {' and '.join(_KEYS)}.",
            ) from None

    def write(self, name: str, path: Path) -> None:
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(max_concurrency=4, preferred_transfer_client="classic")
        with self._call(name) as location:
            self._client.upload_file(str(path), **location, Config=config)

    def read(self, name: str) -> Iterator[bytes]:
        with (
            self._call(name) as location,
            closing(self._client.get_object(**location)["Body"]) as body,
        ):
            yield from body.iter_chunks(_CHUNK)

    def delete(self, name: str) -> None:
        with self._call(name) as location:
            self._client.delete_object(**location)
