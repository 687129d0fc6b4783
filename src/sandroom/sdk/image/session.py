"""One build, from the caller's side: it sends what the engine lacks, and shows progress."""

from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack

from sandroom.api.errors import ConflictError, ImageError, NotFoundError, SandroomError, naming
from sandroom.api.images import HOST, AnyStep, ImageInfo, is_image_id
from sandroom.api.limits import Limits
from sandroom.api.operations import images as ops
from sandroom.api.settings import Settings
from sandroom.api.units import format_size
from sandroom.sdk.transport.link import Link, show_progress
from sandroom.sdk.transport.uploads import Blob, uploaded

# Each build that needs the same upload removes it once, as it ends. That may cost another a try.
_ATTEMPTS = 256
_LARGE_UPLOAD = 32 << 20  # bytes; a smaller upload is over too soon to announce


class BuildSession:
    """One build, which may take several operations. It uploads files when the engine asks."""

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
        self._blobs: dict[str, Blob] = {}

    def offer(self, blobs: Iterable[Blob]) -> None:
        """Makes content available for upload. Nothing is sent unless the engine lacks it."""
        self._blobs |= {blob.digest: blob for blob in blobs}

    async def architecture(self) -> str:
        return (await self.link.call(ops.GetImage(image=HOST))).architecture

    async def make(
        self, op: ops.BuildImage | ops.ImportImage, caches: dict[str, str] | None = None
    ) -> ImageInfo:
        """Runs the operation. If the engine lacks some uploads, it sends them and tries again."""
        built = await self.link.call(op, show_progress)
        async with AsyncExitStack() as uploads:
            for _ in range(_ATTEMPTS):
                if built.image:
                    break
                blobs = [self._blobs[digest] for digest in built.missing]
                if (size := sum(blob.size for blob in blobs)) >= _LARGE_UPLOAD:
                    Settings.from_environment().say(f"sending {format_size(size)}")
                try:
                    await uploads.enter_async_context(uploaded(self.link, blobs))
                    built = await self.link.call(op, show_progress)
                except ConflictError as error:
                    raise ImageError(error.message, error.hint) from None
        if not built.image:
            raise ConflictError("Other builds keep removing this one's uploads.", "Try again.")
        if caches is not None:
            caches.update(built.caches)
        return built.image

    async def build(
        self,
        base: str,
        steps: Sequence[AnyStep],
        name: str | None = None,
        *,
        caches: dict[str, str] | None = None,
    ) -> ImageInfo:
        """`caches` is as in BuildImage, and is updated for the next stage."""
        return await self.make(
            ops.BuildImage(
                base=base,
                steps=tuple(steps),
                name=name,
                rebuild=self._rebuild,
                limits=self._limits,
                wall=self._wall,
                caches=dict(caches or {}),
            ),
            caches,
        )

    async def find(self, name: str) -> ImageInfo:
        """Gives the stored image of that name, or else pulls it, as Docker does."""
        try:
            return await self.link.call(ops.GetImage(image=name))
        except NotFoundError:
            if is_image_id(name):
                raise
        with naming("No stored image has that name"):
            return await self.pull(name, fallback=True)

    async def pull(
        self, reference: str, login: ops.Login | None = None, *, fallback: bool = False
    ) -> ImageInfo:
        """Without `login`, Docker's is looked for, but only once the registry has refused.

        So a public or cached image runs no credential helper, and sends a server no secret.
        """
        op = ops.PullImage(
            reference=reference, login=login, refresh=self._rebuild, fallback=fallback
        )
        try:
            return await self.link.call(op, show_progress)
        except SandroomError as error:
            if login or not (refused := getattr(error, "refused", "")):
                raise
            from sandroom.sdk.image.logins import LoginError, find_login

            try:
                login = await self.link.offload(find_login, reference, refused)
            except LoginError as cause:
                raise type(error)(f"{error.message} {cause.message}", cause.hint) from None
            if not login:
                raise
        return await self.pull(refused, login)  # in full, so that the login can go nowhere else
