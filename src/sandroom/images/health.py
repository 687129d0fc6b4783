"""When to run an image's health check, and when to give up on it. No I/O."""

from sandroom.api.images import HealthCheck, ImageConfig

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1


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
        self.timeout = check.timeout or 30
        self._interval = check.interval or 30
        self._start_period = check.start_period
        self._start_interval = check.start_interval or 5
        self._failures_left = check.retries or 3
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
