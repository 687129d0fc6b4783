"""Images with a system of their own, the store, and what goes wrong."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading

import pytest
import zstandard
from support import PROJECT, cli, eventually, make_home, make_wheel, must, run, unique_seconds
from support import host_processes as processes
from support.images import (
    Blobs,
    blob_store_files,
    busybox_layer,
    debian_program,
    digest,
    entry,
    layout,
    sh,
    symlink,
    tar,
)

import sandroom
from sandroom import Image, ImageError, Room
from sandroom.images.oci import this_architecture
from sandroom.storage import cache
from sandroom.storage.blob_store import BlobStore

pytestmark = pytest.mark.family("image")


def test_whiteouts_owners_and_defaults_are_honoured(tmp_path, enforced):
    first = tar(
        *(entry(name, "old") for name in ("gone", "kept", "emptied/a", "tree/deep/a", "changed")),
        entry("secret", "x", mode=0o640, uid=500, gid=50),
        entry("twin", type=tarfile.LNKTYPE, linkname="kept"),
    )
    second = tar(
        entry("emptied/new", "new"),  # before its folder's whiteout, which must spare it
        *(entry(name) for name in (".wh.gone", ".wh.tree", "emptied/.wh..wh..opq")),
        entry("changed", "new"),
        entry("bin/through-a-link", "new"),
    )
    config = {"Env": ["A=b=c", "PATH=/bin"], "User": "app", "WorkingDir": "/srv/made"}
    image = Image.from_oci(layout(tmp_path / "oci", busybox_layer(), first, second, **config))
    with Room(image=image, env={"B": "stated"}) as room:
        names = {info.name for info in room.list_files("/")}
        assert names >= {"kept", "twin"} and not names & {"gone", "tree", "opt"}
        assert sh(room, "ls /emptied; cat /changed /usr/bin/through-a-link") == "new\nnewnew"
        assert (
            sh(room, "stat -c %h /twin; echo $A $B $PATH $HOME") == "2\nb=c stated /bin /home/app"
        )
        room.write_file("note", "relative")
        assert sh(room, "pwd; cat note") == "/srv/made\nrelative"
        secret = room.stat("/secret")
        assert secret.mode == 0o640
        if enforced.root_user:
            assert (secret.uid, secret.gid, sh(room, "id -u; id -g")) == (500, 50, "500\n600")
            assert not room.exec("touch /kept").ok and room.exec("touch /kept", user="root").ok
        else:
            assert "no range of ids" in room.enforced.warnings[-1]


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_an_imported_folder_is_renamed_and_not_copied(tmp_path, storage):
    """After a refused rename, mv would copy the folder, and so part the file from its twin."""
    twin = entry("twin", type=tarfile.LNKTYPE, linkname="data/sub/a")
    layers = busybox_layer(), tar(entry("data/sub/a", "old"), twin), tar(entry("data/b", "upper"))
    with Room(image=Image.from_oci(layout(tmp_path / "oci", *layers)), storage=storage) as room:
        script = "mv /data /moved; echo new > /moved/sub/a; cat /twin /moved/b"
        assert sh(room, script) == "new\nupper"


def test_an_image_needs_no_shell_python_or_passwd(tmp_path):
    program = entry(
        "busybox", debian_program("busybox-static", "bin/busybox").read_bytes(), mode=0o755
    )
    (tmp_path / "in.txt").write_text("copied")
    image = Image.from_oci(layout(tmp_path / "oci", tar(program, entry("data/sub/a", "moved"))))
    with Room(image=image.copy(tmp_path / "in.txt"), network=sandroom.Network()) as room:
        assert room.exec(["/busybox", "cat", "in.txt"]).stdout == "copied"
        room.move("/data", "/elsewhere")
        assert room.read_file("/elsewhere/sub/a") == b"moved"
        with pytest.raises(FileNotFoundError):
            room.stat("/data")
        assert room.exec("true").exit_code == 127
        assert "Cells need python3" in room.run("1").error.message
        with room.fork() as fork:
            assert fork.read_file("/elsewhere/sub/a") == b"moved"
    with pytest.raises(sandroom.UnsupportedError, match=r"\.pip\(\)"):
        Room(image=image, packages=["six"])


def test_a_layout_that_umoci_made(tmp_path):
    umoci, image = debian_program("umoci", "bin/umoci"), f"{tmp_path}/oci:v1"
    (tmp_path / "base.tar").write_bytes(busybox_layer())
    must(umoci, "init", "--layout", tmp_path / "oci")
    must(umoci, "new", "--image", image)
    must(umoci, "raw", "add-layer", "--image", image, tmp_path / "base.tar")
    must(umoci, "insert", "--image", image, "--whiteout", "/usr/bin/vi")
    must(umoci, "config", "--image", image, "--tag", "v2", "--config.env", "VERSION=2")
    with pytest.raises(sandroom.InvalidRequestError, match="several images: 'v1', 'v2'"):
        Image.from_oci(tmp_path / "oci").build()
    with Room(image=Image.from_oci(tmp_path / "oci", tag="v2")) as room:
        assert sh(room, "echo $VERSION; ls /bin/vi /bin/cat || true") == "2\n/bin/cat"


def docker_save(path, layers, tags=("example.com/library/tool:1",)):
    """Docker's older format, in which a repeated layer is a symlink."""
    root = {"diff_ids": [digest(layer) for layer in layers]}
    config = json.dumps({"architecture": this_architecture(), "rootfs": root}).encode()
    names = [f"{number}/layer.tar" for number in range(len(layers))]
    manifest = [{"Config": f"{digest(config)[7:]}.json", "RepoTags": tags, "Layers": names}]
    files = [entry("manifest.json", json.dumps(manifest)), entry(manifest[0]["Config"], config)]
    for number, (name, layer) in enumerate(zip(names, layers, strict=True)):
        first = layers.index(layer)
        files.append(entry(name, layer) if first == number else symlink(name, f"../{names[first]}"))
    path.write_bytes(gzip.compress(tar(*files), 1) if path.suffix == ".gz" else tar(*files))
    return path


def test_each_form_of_an_image_gives_the_same_id(tmp_path):
    layers = [tar(entry("a", "1")), tar(entry("b", "2")), tar(entry("a", "1"))]
    blobs = Blobs()
    foreign = blobs.image(tar(entry("other")), architecture="s390x")
    skipped = b"\x50\x2a\x4d\x18" + bytes(4)  # an empty skippable frame
    sources = [
        docker_save(tmp_path / "saved.tar.gz", layers),
        docker_save(tmp_path / "saved.tar", layers),
        layout(tmp_path / "zstd", *layers, compress=zstandard.compress),
        layout(tmp_path / "pzstd", *layers, compress=lambda t: skipped + zstandard.compress(t)),
        layout(tmp_path / "plain", *layers, compress=bytes),
        blobs.save(tmp_path / "index", blobs.index(foreign, blobs.image(*layers))),
        shutil.make_archive(tmp_path / "oci", "tar", tmp_path / "index"),
    ]
    ids = set()
    for source in sources:
        ids.add(built := Image.from_oci(source).build().id)
        with Room(image=built) as room:
            assert room.read_file("/a") + room.read_file("/b") == b"12"
        Image.remove(built)  # or the next would not be read
    assert len(ids) == 1


def flipped(folder, size_rank):
    blob = sorted(folder.glob("blobs/sha256/*"), key=lambda p: p.stat().st_size)[size_rank]
    blob.write_bytes(blob.read_bytes()[:-1] + b"?")
    return folder


def cut_short(path):
    path.write_bytes(path.read_bytes()[:5000])
    return path


NOISE = tar(entry("noise", b"".join(digest(b"%d" % n).encode() for n in range(400))))
GOOD = tar(entry("good", "fine"))
BAD_IMAGES = {
    "a changed layer": (lambda p: flipped(layout(p, GOOD, NOISE), -1), "layer .* is damaged"),
    "a changed document": (lambda p: flipped(layout(p, GOOD), -1), "damaged: its hash"),
    "another content": (
        lambda p: layout(p, GOOD, NOISE, diff_ids=[digest(GOOD), digest(b"")]),
        "hash does not match",
    ),
    "broken gzip": (
        lambda p: layout(p, NOISE, compress=lambda d: gzip.compress(d)[:-99]),
        "damaged",
    ),
    "a cut layer": (lambda p: layout(p, GOOD, NOISE[:4000]), "damaged"),
    "a cut archive": (lambda p: cut_short(docker_save(p, [NOISE])), "damaged"),
    "no archive": (lambda p: (p.write_text("FROM host"), p)[1], "not a tar archive"),
    "no image": (lambda p: (p.mkdir(), p)[1], "is not an image"),
    "dots": (lambda p: layout(p, GOOD, tar(entry("a/../../canary", "x"))), "outside its root"),
    "a link out": (
        lambda p: layout(p, tar(symlink("out", str(p.parent)), entry("out/canary", "x"))),
        "outside its root",
    ),
    "a hard link out": (
        lambda p: layout(p, tar(entry("a", type=tarfile.LNKTYPE, linkname="../../canary"))),
        "outside its root",
    ),
    "too large": (lambda p: layout(p, tar(entry("zeros", bytes(3 << 20)))), "larger than 2 MiB"),
    "too large together": (
        lambda p: layout(p, *(tar(entry(name, bytes(800_000))) for name in "abc")),
        "larger than 2 MiB",
    ),
    "too many layers": (lambda p: layout(p, *[GOOD] * 129), "over 128 layers"),
    "another processor": (lambda p: layout(p, GOOD, architecture="s390x"), "linux/s390x"),
}


def test_a_bad_image_is_refused_and_leaves_nothing(new_home, restart, tmp_path):
    restart(max_image_size="2MiB")
    (tmp_path / "canary").write_text("untouched")
    for name, (make, message) in BAD_IMAGES.items():
        with pytest.raises(ImageError, match=message):
            Image.from_oci(make(tmp_path / name)).build("bad")
    sandroom.shutdown()
    assert blob_store_files() == set() and (tmp_path / "canary").read_text() == "untouched"
    assert Image.from_oci(layout(tmp_path / "good", GOOD)).build("good").size == len(GOOD)


def test_a_failed_import_waits_for_a_layer_that_is_still_being_written(
    new_home, monkeypatch, tmp_path
):
    is_writing, has_failed, has_written = (threading.Event() for _ in range(3))
    add = BlobStore.add

    def add_in_order(self, chunks, expected):
        if expected == digest(GOOD)[7:]:
            whole = list(chunks)
            is_writing.set()
            has_failed.wait(0.3)  # only an import that does not wait can set it
            add(self, whole, expected)
            has_written.set()
        else:
            is_writing.wait(60)
            add(self, chunks, expected)

    monkeypatch.setattr(BlobStore, "add", add_in_order)
    image = layout(tmp_path / "oci", GOOD, NOISE, diff_ids=[digest(GOOD), digest(b"")])
    with pytest.raises(ImageError, match="hash does not match"):
        Image.from_oci(image).build("bad")
    had_written = has_written.is_set()
    has_failed.set()
    sandroom.shutdown()
    assert had_written and blob_store_files() == set()


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, enforced):
    if os.geteuid():
        pytest.skip("only root can mount the small disk")
    big = layout(tmp_path / "big", tar(entry("big", bytes(30 << 20))))
    (blob_store := make_home(tmp_path / "home") / "depot").mkdir()
    script = """
        for size in 20m 40m; do  # too small for the layer, and for its unpacked copy
            mount -t tmpfs -o size=$size none "$1"
            "$2" -m sandroom image import "$3"
            find "$1" -type f -size +1
        done"""
    env = os.environ | {"SANDROOM_HOME": str(blob_store.parent)}
    done = run("unshare", "-m", "sh", "-c", script, "sh", blob_store, sys.executable, big, env=env)
    assert done.stderr.count("The disk of SANDROOM_HOME is full") == 2 and not done.stdout, done


def test_sigkill_during_a_build_loses_no_finished_step(new_home):
    seconds = unique_seconds()
    first = "sandroom.Image().run('head -c 8 /dev/urandom > once')"
    code = f"import sandroom; {first}.run(['sleep', '{seconds}']).build('killed')"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as builder:
        eventually(lambda: processes(seconds), 60)
        builder.send_signal(signal.SIGKILL)
    eventually(lambda: not processes(seconds))
    done = run(sys.executable, "-c", f"import sandroom; print({first}.build().id)")
    assert done.stderr == "" and Image.stored() == []
    assert not [name for name in blob_store_files() if name.startswith("drafts")]
    with Room(image=done.stdout.strip()) as room:
        assert len(room.read_file("once")) == 8


def test_a_layer_that_rots_on_disk_is_named_and_made_again(new_home, tmp_path):
    image = Image.from_oci(layout(tmp_path / "oci", GOOD))
    image.build("rotting")
    Image.prune()  # which drops the unpacked copy
    (new_home / "depot/blobs" / digest(GOOD)[7:]).write_bytes(NOISE)
    with pytest.raises(ImageError, match="damaged"):
        Room(image="rotting")
    with Room(image=image) as room:
        assert room.read_file("/good") == b"fine"


def test_remove_and_prune_spare_what_is_in_use(new_home, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    used, unused = (make_wheel(tmp_path, name, "N = 1") for name in ("used", "unused"))
    Room(packages=[unused]).close()
    named = Image().copy(used).build("named:latest")
    nameless = Image().copy(unused).build()
    with Room(packages=[used]) as with_package, Room(image=nameless.id) as on_nameless:
        pruned = Image.prune()
        assert (pruned.steps, pruned.package_layers) == (2, 1)
        assert with_package.run("import used; used.N").value == 1
        assert on_nameless.read_file(unused.name) == unused.read_bytes()
    with pytest.raises(sandroom.NotFoundError):
        Room(image=nameless.id)
    assert Image.stored() == [named] and named.name == "named"
    for name in ("named", "named:latest", named.id):
        with Room(image=name) as room:
            snapshot = room.snapshot()
    Image.remove(named.id)
    with Room(snapshot=snapshot) as room:
        assert room.read_file(used.name) == used.read_bytes()
    for snapshot in sandroom.snapshots():
        sandroom.remove_snapshot(snapshot)
    assert Image.prune().package_layers == 1 and blob_store_files() == set()


def test_the_command_line(new_home, tmp_path):
    saved = docker_save(tmp_path / "saved.tar", [busybox_layer()])
    assert cli("image", "import", saved).stdout == "tool:1\n"
    (folder := tmp_path / "My App").mkdir()
    (folder / "Dockerfile").write_text("FROM tool:1\nARG WHO\nENV WHO=$WHO\n")
    assert cli("image", "build", "--build-arg", "WHO=you", cwd=folder).stdout == "my-app\n"
    assert cli("exec", "--image", "my-app", "sh", "-c", "echo $WHO").stdout == "you\n"
    assert cli("image", "rm", "tool:1").returncode == 0
    (listed,) = json.loads(cli("image", "ls", "--json").stdout)
    assert (listed["base"], listed["config"]["env"]["WHO"]) == ("own", "you")
    assert f"my-app  {listed['id']}  own" in cli("image", "ls").stdout
    assert json.loads(cli("image", "prune", "--json").stdout)["bytes"] == 0
    for arguments, message in (
        (["import", "gone.tar"], "No such file"),
        (["import", "python:3.12"], "SANDROOM_REGISTRY"),
        (["rm", "gone"], "no image 'gone'"),
        (["build", "-t", "host", folder], "cannot name an image"),
    ):
        done = cli("image", *arguments)
        assert done.returncode == 125 and message in done.stderr


def test_an_image_of_format_1_opens_and_a_later_one_is_named(new_home):
    sample = (PROJECT / "tests/formats/image-v1.json").read_bytes()
    file = new_home / "depot/images" / cache.digest("local") / f"{cache.digest('sample')}.json"
    file.parent.mkdir(parents=True)
    (new_home / "depot/blobs").mkdir()
    layer = tar(entry("workspace/a", "kept"), format=tarfile.GNU_FORMAT)
    (new_home / "depot/blobs" / digest(layer)[7:]).write_bytes(layer)
    file.write_bytes(sample)
    assert Image.stored()[0].id == "im-61c663945488314fe324c688"
    with Room(image="sample") as room:
        assert room.read_file("a") == b"kept"
    for text, message in (('{"format": 4}', "Upgrade"), ("{", "damaged")):
        file.write_text(text)
        with pytest.raises(ImageError, match=message):
            Room(image="sample")
    Image.remove("sample")
    assert not file.exists()
