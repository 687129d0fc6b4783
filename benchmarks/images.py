"""The contenders of the row for images."""

from pathlib import Path

from work import Work, expect

TRUE = "/usr/bin/true"


def _recipe():
    from sandroom import Image

    image = Image().pip("six").copy(Path(__file__).with_name("work.py"))
    return image.run("date > built").env(MODE="benchmark")


def _rooms(image: object) -> Work:
    from sandroom import Room

    def work() -> None:
        with Room(image=image) as room:
            expect(room.exec([TRUE]).ok)

    yield work


def room_from_image() -> Work:
    yield from _rooms(_recipe().build("benchmark").name)


def room_from_recipe() -> Work:
    """Each room looks at the copied file again, and looks each step up in the cache."""
    yield from _rooms(_recipe())
