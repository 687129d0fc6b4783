"""Text for a model, which keeps its two ends and leaves out the middle. Does no I/O."""

MAX_TEXT = 30_000


class Excerpt:
    """Text of any length that is added in pieces, in bounded memory."""

    def __init__(self) -> None:
        self.length = 0
        self._start = self._end = ""

    def add(self, text: str) -> None:
        self.length += len(text)
        self._start += text[: MAX_TEXT - len(self._start)]
        self._end = (self._end + text[-MAX_TEXT:])[-MAX_TEXT:]

    def shown(self, limit: int = MAX_TEXT) -> str:
        if (extra := self.length - limit) <= 0:
            return self._start
        half = limit // 2
        return f"{self._start[:half]}\n[{extra:,} characters left out]\n{self._end[-half:]}"
