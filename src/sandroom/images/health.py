"""When to run an image's health check, and when to give up on it. No I/O."""

from sandroom.api.images import HealthCheck, ImageConfig

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1
_SHORTEST_INTERVAL = 0.05  # these probes never end, and each costs the host some time
_TIMEOUT, _INTERVAL, _RETRIES = 30, 30, 3  # Docker's defaults


def probe_command(config: ImageConfig) -> list[str] | None:
    """Gives the argv of the image's check, or None if it has none that Docker would run."""
    match config.healthcheck and config.healthcheck.test:
        case ("CMD", *argv) if argv:
            return argv
        case ("CMD-SHELL", *words) if words:
            return [*(config.shell or ("/bin/sh", "-c")), *words]
    return None


class HealthSchedule:
    """Probes far more often than Docker, but gives up no sooner.

    Docker's first probe comes after a whole interval, by default 30 s. So the probes here begin at
    once, and a failure counts towards `retries` only when Docker would have counted one. Times are
    seconds since the entrypoint started.
    """

    def __init__(self, check: HealthCheck) -> None:
        self.timeout = check.timeout or _TIMEOUT
        self._interval = max(check.interval or _INTERVAL, _SHORTEST_PAUSE)
        self._start_period = check.start_period
        self._start_interval = max(check.start_interval or 5, _SHORTEST_PAUSE)
        self._failures_left = check.retries or _RETRIES
        self._due = self._start_period + self._interval_at(0)  # of the next probe that counts

    def _interval_at(self, time: float) -> float:
        return self._start_interval if time < self._start_period else self._interval

    def after_failure(self, started: float, ended: float) -> float | None:
        """Gives the pause before the next probe, or None if the room is now unhealthy."""
        if started >= self._due:
            self._failures_left -= 1
            self._due = ended + self._interval
        if not self._failures_left:
            return None
        # A probe that is slow may be taking the CPU from the service that it waits for.
        pause = max(min(ended / 10, _LONGEST_PAUSE), _SHORTEST_PAUSE, ended - started)
        return max(min(pause, self._interval_at(ended), self._due - ended), 0)


class HealthHistory:
    """Follows the probes that come after the first verdict, at Docker's own pace."""

    def __init__(self, check: HealthCheck) -> None:
        self.timeout = check.timeout or _TIMEOUT
        self.interval = max(check.interval or _INTERVAL, _SHORTEST_INTERVAL)
        self.is_healthy = True
        self._retries = check.retries or _RETRIES
        self._failures = 0

    def add(self, *, passed: bool) -> None:
        """One success makes it healthy, and `retries` failures in a row unhealthy."""
        self._failures = 0 if passed else self._failures + 1
        self.is_healthy = passed or (self.is_healthy and self._failures < self._retries)
