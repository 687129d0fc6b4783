"""The contenders of the row for `apt-get install`.

Each installs the same generated packages on a fresh system, from a repository in a local folder.
Each package has 122 files. Some have a maintainer script, and one a trigger that reads all files.
"""

import hashlib
import itertools
import random
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandroom import Room
from sandroom.verify.bench.peers import program
from sandroom.verify.bench.rows.walls import runsc_bundle
from sandroom.verify.bench.rows.work import Work, expect, run

_PACKAGES, _FOLDERS, _FILES = 8, 10, 12
_POSTINST = """#!/bin/sh
set -e
update-alternatives --quiet --install /usr/bin/sample sample /usr/bin/{name} {number}
mkdir -p /var/lib/sample
sed s/NAME/{name}/ /usr/share/sample/{name}/settings > /var/lib/sample/{name}
"""
_ON_TRIGGER = """#!/bin/sh
set -e
find /usr/share/sample -name '*.txt' -exec md5sum {} + > /var/lib/sample-index
"""
# Prints the times before and after the installation, and how many files the trigger has indexed.
_INSTALL = """
set -e
export DEBIAN_FRONTEND=noninteractive LC_ALL=C PATH=/usr/sbin:/usr/bin
echo 'deb [trusted=yes] file:/tmp/repository ./' > /tmp/sources.list
apt='apt-get -qq -o Dir::Etc::SourceList=/tmp/sources.list -o Dir::Etc::SourceParts=-'
$apt update >&2
started=$EPOCHREALTIME
$apt install sample-0 > /tmp/log 2>&1 || { tail /tmp/log >&2; exit 1; }
echo $started $EPOCHREALTIME $(wc -l < /var/lib/sample-index)
"""


def _contents(number: int) -> dict[str, str]:
    """Gives the files of a package. The first has the trigger, and depends on all the others."""
    name, seeded = f"sample-{number}", random.Random(number)
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\n"
    control += "Maintainer: Nobody <nobody@example.com>\nDescription: A sample\n"
    files = {f"usr/bin/{name}": "#!/bin/sh\n", f"usr/share/sample/{name}/settings": "name=NAME\n"}
    words = [seeded.randbytes(4).hex() for _ in range(500)]
    for folder, file in itertools.product(range(_FOLDERS), range(_FILES)):
        text = " ".join(seeded.choices(words, k=int(seeded.expovariate(1 / 2000))))
        files[f"usr/share/sample/{name}/{folder}/{file}.txt"] = text
    if not number:
        control += f"Depends: {', '.join(f'sample-{n}' for n in range(1, _PACKAGES))}\n"
        files["DEBIAN/triggers"] = "interest-noawait /usr/share/sample\n"
        files["DEBIAN/postinst"] = _ON_TRIGGER
    elif number % 3 == 0:
        files["DEBIAN/postinst"] = _POSTINST.format(name=name, number=number)
    return files | {"DEBIAN/control": control}


@contextmanager
def _repository() -> Iterator[Path]:
    program("apt-get")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        repository, tree = Path(folder, "repository"), Path(folder, "tree")
        repository.mkdir()
        index = ""
        for number in range(_PACKAGES):
            for name, text in (files := _contents(number)).items():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_text(text)
                (tree / name).chmod(0o755 if text.startswith("#!") else 0o644)
            (tree / "DEBIAN").chmod(0o755)
            package = repository / f"{number}.deb"
            run(program("dpkg-deb"), "--root-owner-group", "-Zxz", "-z0", "--build", tree, package)
            shutil.rmtree(tree)
            data = package.read_bytes()
            index += f"{files['DEBIAN/control']}Filename: ./{package.name}\nSize: {len(data)}\n"
            index += f"SHA256: {hashlib.sha256(data).hexdigest()}\n\n"
        (repository / "Packages").write_text(index)
        yield repository


def _seconds(printed: str) -> float:
    started, ended, indexed = printed.split()
    expect(int(indexed) == _PACKAGES * _FOLDERS * _FILES)
    return float(ended) - float(started)


def _in_room(wall: str) -> Work:
    def work() -> float:
        with Room(wall=wall, sudo=True) as room:
            room.upload(repository, "/tmp/repository")
            return _seconds(room.exec(_INSTALL, user="root", timeout=600).stdout)

    with _repository() as repository:
        yield work


def apt_in_container() -> Work:
    yield from _in_room("container")


def apt_on_gvisor() -> Work:
    yield from _in_room("gvisor")


def apt_under_runsc() -> Work:
    """The floor: plain runsc on the host's system, with no CPU limit and no hooks of ours.

    It gets a room's package database, since the host's takes dpkg longer to read.
    """
    names = map(str, itertools.count())
    with _repository() as repository:
        with Room(wall="container", sudo=True) as room:
            room.exec("tar -cf /tmp/database.tar -C /var/lib dpkg", user="root")
            room.download("/tmp/database.tar", repository / "database.tar")
        script = f"""
            set -e; PATH=/usr/bin
            rm -rf /var/lib/dpkg /tmp/repository /tmp/sources.list /tmp/log
            cp -r {shlex.quote(str(repository))} /tmp/repository
            tar -xf /tmp/repository/database.tar -C /var/lib
        """
        with runsc_bundle("/bin/bash", "-c", script + _INSTALL, is_writable=True) as (
            runsc,
            bundle,
        ):
            yield lambda: _seconds(run(*runsc, "run", f"--bundle={bundle}", next(names)))
