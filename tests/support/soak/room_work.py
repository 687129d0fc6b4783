"""Work inside rooms: commands, cells, files, and saving and waking."""

import tempfile
from pathlib import Path

import sandroom
from sandroom import Limits, Room
from support.soak.tasks import expect, intact, printed, value, work


@work(container=10_200, gvisor=6, microvm=0.3)
def command(task):
    with task.room() as room:
        expect(printed(room.exec(["echo", task.word])), f"{task.word}\n")


@work(isolate=8700)
def javascript(task):
    with task.room() as room:
        expect(value(room.run(f"'{task.word}'.toUpperCase()")), task.word.upper())


@work(container=40, gvisor=1)
def cells(task):
    with task.room() as room:
        value(room.run(f"word = '{task.word}'"))
        expect(value(room.run("word * 2")), task.word * 2)


@work(container=60)
def session(task):
    with task.room() as room, room.session() as shell:
        printed(shell.exec(f"cd /tmp; word={task.word}"))
        expect(printed(shell.exec("echo $PWD $word")), f"/tmp {task.word}\n")


@work(container=200, isolate=100, gvisor=1)
def files(task):
    with task.room() as room:
        room.write_file("data", data := task.random.randbytes(task.random.randrange(50_000)))
        expect(room.read_file("data"), data)


@work(container=15)
def transfer(task):
    sizes = {"empty": 0, "small": 1000, "large": 3 << 20}
    contents = {name: task.random.randbytes(size) for name, size in sizes.items()}
    with tempfile.TemporaryDirectory() as folder, task.room() as room:
        (source := Path(folder, "source")).mkdir()
        for name, data in contents.items():
            (source / name).write_bytes(data)
        room.upload(source)
        saved = room.download("source", Path(folder, "target"))
        expect({path.name: path.read_bytes() for path in saved}, contents)


@work(container=60, gvisor=1)
def on_disk(task):
    with task.room(storage="disk") as room:
        expect(printed(room.exec(f"echo {task.word} > note && cat note")), f"{task.word}\n")


@work(container=15, is_kept=True)
def kept(task):
    room = task.room(keep=True)
    try:
        room.write_file("note", task.word)
        room.sleep(to_disk=True)
        expect(Room.connect(room.id, client=task.client).read_file("note").decode(), task.word)
    finally:
        room.close()


@work(container=30, isolate=10, gvisor=1)
def sleep(task):
    with task.room() as room:
        room.write_file("note", task.word)
        room.sleep(to_disk=task.random.random() < 0.5)
        expect(room.state, "sleeping")
        expect(room.read_file("note").decode(), task.word)


@work(container=15, isolate=10, gvisor=0.5)
def snapshot_and_restore(task):
    with task.room() as room:
        room.write_file("note", task.word)
        snapshot = room.snapshot()
        room.write_file("note", "a mistake")
        room.restore(snapshot)
        expect(room.read_file("note").decode(), task.word)
    with task.room(snapshot=snapshot) as room:
        expect(room.read_file("note").decode(), task.word)
    sandroom.remove_snapshot(snapshot, client=task.client)


@work(container=15, isolate=30, gvisor=0.5)
def fork(task):
    with task.room() as room:
        room.write_file("note", task.word)
        with task.made(room.fork()) as copy:
            expect(copy.read_file("note").decode(), task.word)
            copy.write_file("note", "changed")
        expect(room.read_file("note").decode(), task.word)


@work(container=25)
def sudo(task):
    with task.room(sudo=True) as room:
        expect(printed(room.exec("sudo id -u")), "0\n")


@work(container=15, isolate=5)
def timeout(task):
    with task.room(limits=Limits(timeout=0.02)) as room:
        result = room.run("for (;;);") if task.wall == "isolate" else room.exec("sleep 600")
        expect(result.stopped_by, "timeout")


@work(container=3)
def out_of_memory(task):
    with task.room(limits=Limits(memory="48MiB")) as room:
        hog = ["python", "-c", "import time; x = b'1' * (100 << 20); time.sleep(20)"]
        expect(intact(room.exec(hog)).stopped_by, "memory")
