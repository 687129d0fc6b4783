"""The contenders of the row for images."""

import os
from pathlib import Path

from sandroom import Image, Room
from sandroom.verify.bench.rows.work import TRUE, Work, expect


def _recipe() -> Image:
    image = Image().pip("six").copy(Path(__file__).with_name("work.py"))
    return image.run("date > built").env(MODE="benchmark")


def _rooms(image: Image | str) -> Work:
    def work() -> None:
        with Room(image=image) as room:
            expect(room.exec([TRUE]).ok)

    yield work


def room_from_image() -> Work:
    name = f"benchmark-{os.urandom(4).hex()}"
    _recipe().build(name)
    try:
        yield from _rooms(name)
    finally:
        Image.remove(name)


def room_from_recipe() -> Work:
    """Each room looks at the copied file again, and looks each step up in the cache."""
    yield from _rooms(_recipe())
