"""A long list is made once, in slices, and its pages neither skip nor repeat an item."""

import asyncio
import functools
import random

import pytest

from sandroom.api import slices
from sandroom.api.operations import rooms as ops
from sandroom.api.results import FileInfo
from sandroom.rooms.features import files
from sandroom.server.e2b import paging as e2b
from sandroom.server.middleware import remainders
from sandroom.server.middleware.identities import Identity
from sandroom.server.middleware.paging import Paging, page_of
from sandroom.service.handler import Caller

LIST = ops.ListFiles(room="r", path=".")
ANN = Identity(Caller("a", token_id="1"))


def on_a_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run


def file_named(name):
    numbers = dict.fromkeys(("size", "mode", "modified", "uid", "gid"), 0)
    return FileInfo(name=name, path=f"/{name}", type="file", target=None, **numbers)


class Folder:
    def __init__(self, count):
        self.names = {f"{number:05}" for number in range(count)}
        self.listings = 0
        self.kept = remainders.Remainders()

    async def list(self, op):
        self.listings += 1
        return [*map(file_named, self.names)]

    async def page(self, cursor=None, who=ANN, op=LIST, size=50):
        page = await page_of(self.list, op, Paging(cursor, size), who, self.kept)
        return [item.name for item in page["items"]], page["next"]


@on_a_loop
async def test_a_long_list_is_made_once():
    folder = Folder(3000)
    found, cursor = await folder.page()
    while cursor:
        names, cursor = await folder.page(cursor)
        found += names
    assert found == sorted(folder.names) and folder.listings == 1


@pytest.mark.parametrize("seed", range(5))
@on_a_loop
async def test_what_stays_comes_once_whatever_else_changes_and_whatever_is_kept(seed):
    folder, chance = Folder(600), random.Random(seed)
    stayed = set(folder.names)
    found, cursor = await folder.page()
    while cursor:
        folder.names -= set(chance.sample(sorted(folder.names), 10))
        stayed &= folder.names
        folder.names |= {f"{chance.randrange(600):05}x" for _ in range(10)}
        if chance.random() < 0.3:
            folder.kept = remainders.Remainders()  # another gateway, or a restart
        if chance.random() < 0.3:
            await folder.page(cursor)  # its reply was lost
        names, cursor = await folder.page(cursor, size=chance.randrange(1, 80))
        found += names
    assert found == sorted(set(found)) and stayed <= set(found)


@on_a_loop
async def test_a_client_is_never_given_the_older_list_of_another():
    folder = Folder(300)
    _, older = await folder.page(size=25)
    folder.names.add("new")
    _, cursor = await folder.page()
    await folder.page(older, size=25)  # it has now come to the same item
    assert "new" in (await folder.page(cursor, size=1000))[0]


@on_a_loop
async def test_another_token_or_query_goes_through_the_dispatcher_and_its_checks():
    folder = Folder(300)
    _, cursor = await folder.page()
    await folder.page(cursor, who=Identity(Caller("a", token_id="2")))
    await folder.page(cursor, who=Identity(Caller("b", token_id="1")))
    await folder.page(cursor, op=ops.ListFiles(room="other", path="."))
    assert folder.listings == 4
    await folder.page(cursor)
    assert folder.listings == 4


@pytest.mark.parametrize("bound", [("KEPT_BYTES", 1), ("KEPT_LISTS", 1)])
@on_a_loop
async def test_a_tenant_evicts_only_its_own_lists(monkeypatch, bound):
    monkeypatch.setattr(remainders, *bound)
    folder, bob = Folder(300), Identity(Caller("b", token_id="2"))
    cursors = [(await folder.page(who=who))[1] for who in (bob, ANN, ANN)]
    await folder.page(cursors[0], who=bob)
    await folder.page(cursors[2])
    assert folder.listings == 3
    await folder.page(cursors[1])
    assert folder.listings == 4


@on_a_loop
async def test_a_list_that_nobody_asks_for_is_dropped(monkeypatch):
    monkeypatch.setattr(remainders, "KEPT_SECONDS", 0)
    folder = Folder(300)
    _, cursor = await folder.page()
    await asyncio.sleep(0.001)  # timers fire in order
    await folder.page(cursor)
    assert folder.listings == 2


@pytest.mark.parametrize("order", ["asc", "desc"])
@on_a_loop
async def test_e2b_lists_are_made_once_too_and_their_tokens_outlive_that(order):
    made, kept, token, found = [], remainders.Remainders(), None, []

    async def rows():
        made.append(1)
        return [e2b.Row(float(n // 3), f"r_{n:03}", n) for n in random.sample(range(500), 500)]

    for number in range(5):
        kept = remainders.Remainders() if number == 2 else kept
        reply = await e2b.page_of(rows, e2b.Paging(order=order, next_token=token), ANN, kept)
        token = reply.headers.get("x-next-token")
        found += map(int, reply.body.strip(b"[]").split(b","))
    assert (found, token, len(made)) == (sorted(range(500), reverse=order == "desc"), None, 2)


@on_a_loop
async def test_a_listing_is_parsed_and_sorted_a_slice_at_a_time():
    names = [f"{n % 7}{'/-.'[n % 3]}{n}" for n in random.Random(1).sample(range(5000), 5000)]
    data = "".join(f"33188 1 1.5 0 0\0{name}\0\0" for name in names).encode()
    steps = [0]  # how many entries were touched in each turn of the event loop

    def counted(entry):
        steps[-1] += 1
        return entry

    async def work():
        entries = await slices.list_in_slices(map(counted, files._read_listing(data, "/")))
        return await slices.sorted_in_slices(entries, lambda it: files._by_name(counted(it)))

    task = asyncio.create_task(work())
    while not task.done():
        steps.append(0)
        await asyncio.sleep(0)
    assert [it.name for it in task.result()] == sorted(names, key=lambda name: name.split("/"))
    assert max(steps) < 1300
