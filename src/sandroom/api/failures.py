"""Failures that no caller is waiting for, as in clean-up and background work."""

from collections.abc import Iterator
from contextlib import contextmanager

from sandroom.api.errors import SandroomError


@contextmanager
def logging_failure(work: str) -> Iterator[None]:
    """Logs an error to the `sandroom` logger and goes on, so that the next step still runs."""
    try:
        yield
    except Exception as error:
        import logging

        is_bug = not isinstance(error, SandroomError | OSError)
        logging.getLogger("sandroom").warning("%s failed: %s", work, error, exc_info=is_bug)
