"""One build, from the caller's side: it sends what the engine lacks, and shows progress."""

from collections.abc import Iterable, Sequence

from sandroom.api.errors import ConflictError, ImageError
from sandroom.api.images import HOST, AnyStep, ImageInfo
from sandroom.api.limits import Limits
from sandroom.api.operations import images as ops
from sandroom.api.settings import Settings
from sandroom.api.units import format_size
from sandroom.sdk.transport.link import Link
from sandroom.sdk.transport.uploads import Parcel, uploaded

_ATTEMPTS = 4
_WORTH_SAYING = 32 << 20


def _say(text: str) -> None:
    Settings.from_environment().say(text)


def _show(_: str, data: bytes) -> None:
    for line in data.decode(errors="replace").splitlines():
        _say(line)


class Session:
    def __init__(
        self,
        link: Link,
        rebuild: bool = False,
        limits: Limits | None = None,
        wall: str | None = None,
    ) -> None:
        self.link = link
        self._rebuild = rebuild
        self._limits = Limits() if limits is None else limits
        self._wall = wall
        self._parcels: dict[str, Parcel] = {}

    def offer(self, parcels: Iterable[Parcel]) -> None:
        self._parcels |= {parcel.digest: parcel for parcel in parcels}

    async def architecture(self) -> str:
        return (await self.link.call(ops.GetImage(image=HOST))).architecture

    async def make(self, op: ops.BuildImage | ops.ImportImage) -> ImageInfo:
        built = await self.link.call(op, _show)
        for _ in range(_ATTEMPTS):  # another build can take away an upload that both need
            if built.image:
                return built.image
            parcels = [self._parcels[digest] for digest in built.missing]
            if (size := sum(parcel.size for parcel in parcels)) >= _WORTH_SAYING:
                _say(f"sending {format_size(size)}")
            try:
                async with uploaded(self.link, parcels):
                    built = await self.link.call(op, _show)
            except ConflictError as error:
                raise ImageError(error.message, error.hint) from None
        if built.image:
            return built.image
        raise ConflictError("Other builds keep removing this one's uploads.", "Try again.")

    async def build(
        self, base: str, steps: Sequence[AnyStep], name: str | None = None
    ) -> ImageInfo:
        return await self.make(
            ops.BuildImage(
                base=base,
                steps=tuple(steps),
                name=name,
                rebuild=self._rebuild,
                limits=self._limits,
                wall=self._wall,
            )
        )

    async def pull(self, reference: str, login: ops.Login | None = None) -> ImageInfo:
        op = ops.PullImage(reference=reference, login=login, refresh=self._rebuild)
        return await self.link.call(op, _show)
