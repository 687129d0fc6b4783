"""The `sandroom` logger. At DEBUG it shows each step of a room's life, and never a secret."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from sandroom.api.errors import SandroomError

logger = logging.getLogger("sandroom")


@contextmanager
def logging_failure(work: str) -> Iterator[None]:
    """Logs an error and goes on, for clean-up and background work that no caller waits for."""
    try:
        yield
    except Exception as error:
        is_bug = not isinstance(error, SandroomError | OSError)
        logger.warning("%s failed: %s", work, error, exc_info=is_bug)
