"""Dockerfiles: how they are read, and what they build."""

import gzip
import hashlib
import tarfile

import pytest
import zstandard
from support import PROJECT, need
from support.images import busybox_layer, entry, layout, sh, symlink, tar

from sandroom import Compose, Image, ImageError, InvalidRequestError, Network, Room


@pytest.fixture(scope="module", autouse=True)
def busybox(tmp_path_factory, home):
    folder = layout(tmp_path_factory.mktemp("busybox") / "oci", busybox_layer(), Env=["BASE=1"])
    Image.from_oci(folder).build("busybox")
    yield
    Image.remove("busybox")


@pytest.fixture
def recipe(tmp_path):
    def write(text, files=(), **options):
        for name, content in {"Dockerfile": text, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return Image.from_dockerfile(tmp_path, **options)

    return write


def files_in(room, folder):
    return [
        info.name for info in room.list_files(folder, recursive=True) if info.type != "directory"
    ]


STAGES = r"""# syntax=ignored
ARG BASE=busybox
ARG VERSION=1

FROM $BASE AS unused
RUN exit 1

FROM --platform=$BUILDPLATFORM ${BASE} AS Builder
ARG VERSION
ARG MODE=debug BASE_TOO=${BASE}
ENV GREETING="hello world" \
    # a comment, and then an empty line

    PATH=/out:$PATH
WORKDIR /out
RUN printf '#!/bin/sh\necho %s\n' "$VERSION $MODE $BASE_TOO $GREETING" > tool \
 && chmod 750 tool && ln tool twin && ln -s tool link && mkdir sub && echo 1 > sub/a.txt \
 && touch -t 200001010000 sub/a.txt

FROM builder AS checked
RUN ["tool"]

FROM busybox
LABEL any=thing
EXPOSE 80
COPY --from=checked /out /app
COPY --from=1 --chown=app:staff --chmod=600 out/s*/*.txt /data/
COPY --from=busybox /etc/group /group.copy
ENV OLD form with spaces
USER app
WORKDIR /home/app
WORKDIR sub
SHELL ["/bin/sh", "-euc"]
RUN --mount=type=cache,target=/cache echo "[${VERSION:-}] $-" > seen
ENTRYPOINT ["never"]
CMD run
"""


def test_stages(recipe, enforced):
    image = recipe(STAGES, args={"VERSION": "2"})
    config = image.build().config
    assert (config.entrypoint, config.cmd) == (("never",), ("/bin/sh", "-euc", "run"))
    with Room(image=image) as room:
        assert (
            sh(room, "tail -1 /app/link", user="root" if enforced.root_user else None)
            == "echo 2 debug 1 hello world"
        )
        assert (
            sh(room, "pwd; echo $OLD $BASE [$GREETING]") == "/home/app/sub\nform with spaces 1 []"
        )
        assert sh(room, "cat seen").startswith("[] ") and "u" in sh(room, "cat seen")
        assert (
            sh(room, "stat -c '%a %h' /app/twin /data/a.txt /group.copy") == "750 2\n600 1\n644 1"
        )
        assert room.stat("/app/sub/a.txt").modified == 946684800
        if enforced.root_user:
            assert sh(room, "stat -c %u:%g /app /data/a.txt .").split() == [
                "0:0",
                "500:50",
                "500:600",
            ]
    with Room(image=recipe(STAGES, target="BUILDER")) as room:
        assert sh(room, "tool") == "1 debug 1 hello world"
    with pytest.raises(ImageError, match="Dockerfile, line 6: RUN exit 1: It failed"):
        recipe(STAGES, target="unused").build()
    for options, message in (
        ({"target": "buidler"}, "'builder'"),
        ({"args": {"MOED": ""}}, "It has: .* MODE"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            recipe(STAGES, **options).build()


HEREDOCS = """\
FROM busybox
ARG WHO=you
RUN <<EOF
echo "$WHO" > /a
# not a comment of the Dockerfile's
echo 'two' >> /a
EOF
RUN <<'END'
#!/bin/awk -f
BEGIN { print "awk" > "/b" }
END
RUN cat <<-ONE > /c && cat <<"TWO" >> /c
\t$WHO
\tONE
$WHO
TWO
COPY <<EOF <<'RAW' /texts/
"$WHO" \\$WHO \\n
EOF
$WHO
RAW
COPY --chmod=0755 <<EOF script
echo $((1<<2))
EOF
RUN echo "<<NOT" $((1 << 2)) > /d
"""


def test_heredocs_and_a_file_as_windows_saves_it(recipe):
    with Room(image=(clean := recipe(HEREDOCS).build().id)) as room:
        assert sh(room, "cat /a /b /c /texts/EOF /texts/RAW /d; sh /script").splitlines() == [
            *("you", "two", "awk", "you", "$WHO", '"you" $WHO \\n', "$WHO", "<<NOT 4", "4")
        ]
    lower = HEREDOCS.replace("RUN ", "  run\t").replace("FROM", "from").replace("COPY", "Copy")
    assert recipe(b"\xef\xbb\xbf" + lower.replace("\n", "\r\n").encode()).build().id == clean


def test_copy_add_and_dockerignore(recipe, tmp_path, enforced):
    archive = tar(
        entry("./tools/run", "x", mode=0o755, uid=500, mtime=1000),
        entry("./tools/twin", type=tarfile.LNKTYPE, linkname="./tools/run"),
        symlink("link", "tools/run"),
    )
    names = "a.py .env sub/b.py sub/c.log d.log logs/keep.txt logs/drop.txt node_modules/x"
    files = dict.fromkeys([*names.split(), "with space"], "text") | {
        "t.tgz": gzip.compress(archive)
    }
    files[".dockerignore"] = (
        "\ufeff.env\r\n# a\r\n**/*.log\r\n/node_modules/\r\nlogs\r\n!logs/keep.txt"
    )
    image = recipe(
        "FROM scratch\nCOPY . all\nCOPY *.py sub /flat/\nCOPY a.py /renamed\nCOPY a.py /flat/sub\n"
        'COPY ["with space", "/flat"]\nADD t.tgz /unpacked\nCOPY t.tgz /packed\nADD a.py /added\n'
        "FROM scratch\nCOPY --from=0 / /",
        files,
    )
    with Room(image=image) as room:
        assert files_in(room, "/all") == [
            *(".dockerignore", "Dockerfile", "a.py", "logs/keep.txt", "sub/b.py", "t.tgz"),
            "with space",
        ]
        assert files_in(room, "/flat") == ["a.py", "b.py", "sub", "with space"]
        assert files_in(room, "/unpacked") == ["link", "tools/run", "tools/twin"]
        assert room.read_file("/packed") == files["t.tgz"]
        assert room.read_file("/renamed") == room.read_file("/added") == b"text"
        twin = room.stat("/unpacked/tools/twin")
        assert (twin.mode, twin.modified) == (0o755, 1000)
        assert twin.uid == (500 if enforced.root_user else 1000)
    before = image.build().id
    (tmp_path / "sub/c.log").write_text("ignored, so no step runs again")
    assert image.build().id == before


MOUNTS = """\
FROM busybox AS tools
RUN mkdir /kit && echo tool > /kit/tool
FROM busybox
WORKDIR /app
ARG LOCK=lock
RUN echo covered > lock && chmod 600 lock && mkdir -p src/old && echo kept > /tmp/kept
RUN --mount=type=bind,source=$LOCK,target=lock \\
    --mount=from=tools,src=/kit/tool,dst=src/deep/tool --mount=target=src,rw \\
    --mount=type=bind,from=tools,source=/kit,target=/new/kit --mount=type=tmpfs,target=/tmp \\
    --mount=type=cache,target=/var/cache/it --mount=type=secret,id=optional \\
    echo $(cat lock src/deep/tool /new/kit/tool) $(ls -A src) $(ls /tmp; stat -c %a /tmp) > seen \\
    && touch src/scrap /tmp/scrap /var/cache/it/entry
"""


def test_mounts_are_there_only_for_their_command(recipe, tmp_path):
    image = recipe(MOUNTS, {"lock": "one\n", ".env": "", ".dockerignore": ".*\nDockerfile"})
    with Room(image=image) as room:
        assert sh(room, "cat seen") == "one tool tool deep lock 1777"
        assert sh(room, "cat lock; stat -c %a lock; ls src; ls /tmp").split() == [
            *("covered", "600", "old", "kept")
        ]
        assert not room.exec("ls /new || ls /var/cache/it").ok
    (tmp_path / "lock").write_text("two\n")
    with Room(image=image.build().id) as room:
        assert sh(room, "cat seen").startswith("two ")


CACHES = """\
FROM busybox AS first
RUN mkdir -p /c/old && echo own > /c/old/file && touch -d 2001-01-01 /c/old
RUN --mount=type=cache,target=/c --mount=type=cache,id=named,target=/c/inner \\
    test ! -e /c/old && mkdir /c/closed && echo CANARY$$ > /c/closed/token && chmod 555 /c/closed \\
    && head -c 2000000 /dev/urandom > /c/large && echo one > /c/inner/log
RUN --mount=type=cache,id=named,target=/a --mount=type=cache,id=named,target=/new/b \\
    echo two >> /new/b/log && cat /proc/sys/kernel/random/uuid > /ran
FROM first
ARG WORD
RUN --mount=type=cache,target=/c --mount=type=cache,id=named,target=/elsewhere \\
    --mount=type=cache,id=other,target=/empty \\
    echo $WORD $(ls /c /empty) $(cat /elsewhere/log) $(cut -c-6 /c/closed/token) > /seen \\
    && rm -r /empty
"""


def test_a_cache_reaches_later_steps_and_stays_out_of_the_image(recipe):
    runs = set()
    for word in ("fresh", "cached"):  # the second time, only the last step runs
        built = recipe(CACHES, args={"WORD": word}).build()
        assert built.size - recipe("FROM busybox").build().size < 1_000_000
        with Room(image=built.id) as room:
            assert sh(room, "cat /seen") == f"{word} /c: closed large /empty: one two CANARY"
            assert sh(room, "find /c").split() == ["/c", "/c/old", "/c/old/file"]
            assert room.stat("/c/old").modified < 1e9
            assert not room.exec("ls /a || ls /new || ls /elsewhere").ok
            runs.add(sh(room, "cat /ran"))
    assert len(runs) == 1


AS_BUILDKIT = """\
FROM busybox AS last
ARG BASE=argument LATER=argument TARGETVARIANT TARGETSTAGE
ENV LATER=variable SEEN=$BASE
RUN cat << EOF > /seen && mkdir -p /owned/sub
$BASE $LATER [${TARGETVARIANT-unset}] $TARGETSTAGE
EOF
COPY absent* /absent/
COPY --from=busybox /absent* /absent/
COPY --chown=app --chmod=u+x,o= --exclude=**/*.md --exclude=skip src /owned
COPY --parents src/./**/*.md src/sub/a /parents
ADD t.zst /unpacked
ADD --unpack=false t.zst /packed
"""


def test_arguments_and_copies_follow_buildkit(recipe, enforced):
    files = dict.fromkeys(["src/sub/a", "src/sub/b.md", "src/skip/c"], "")
    files["t.zst"] = zstandard.compress(tar(entry("inside", "x")))
    image = recipe(AS_BUILDKIT, files, args={"HTTPS_PROXY": "http://unused.example"})
    with Room(image=image) as room:
        assert sh(room, "cat /seen; echo $BASE $SEEN") == "argument variable [] last\n1 argument"
        assert not room.exec("ls /absent").ok
        assert files_in(room, "/owned") == ["sub/a"]
        assert room.stat("/owned/sub/a").mode & 0o707 == 0o700
        owners = [room.stat(path).uid for path in ("/owned", "/owned/sub")]
        assert owners == ([0, 500] if enforced.root_user else [1000, 1000])
        assert (
            sh(room, "cd /parents; echo $(find * | sort)") == "src src/sub src/sub/a sub sub/b.md"
        )
        assert room.read_file("/unpacked/inside") == b"x"
        assert room.read_file("/packed") == files["t.zst"]


def test_a_base_with_onbuild_is_refused(recipe, tmp_path):
    folder = layout(tmp_path / "oci", busybox_layer(), OnBuild=["COPY . /app"])
    base = Image.from_oci(folder).build()
    with pytest.raises(InvalidRequestError, match=r"line 1: .* has ONBUILD COPY \. /app"):
        recipe(f"FROM {base.id}").build()


def test_run_reaches_what_the_build_allows(recipe, servers):
    server = servers.start()
    text, network = f"FROM busybox\nRUN wget -q -O /got {server.url}", Network([server.rule])
    for shut, allowed in ((text, None), (text.replace("RUN", "RUN --network=none"), network)):
        with pytest.raises(ImageError, match="line 2"):
            recipe(shut, network=allowed).build()
    assert not server.requests
    with Room(image=recipe(text, network=network)) as room:
        assert room.read_file("/got") == b"hello"


def test_add_downloads_what_the_build_allows(recipe, servers):
    server, checksum = servers.start(), hashlib.sha256(b"hello").hexdigest()
    text = (
        f"FROM scratch\nADD --checksum=sha256:{checksum} {server.url.rstrip('/')}/a%5B1%5D?b /in/"
    )
    with pytest.raises(ImageError, match=r"(?s)line 2: .*--allow"):
        recipe(text).build()
    assert not server.requests
    with pytest.raises(ImageError, match="checksum does not match"):
        recipe(text.replace(checksum, "0" * 64), network=Network([server.rule])).build()
    with Room(image=recipe(text, network=Network([server.rule]))) as room:
        assert (room.read_file("/in/a[1]"), room.stat("/in/a[1]").mode) == (b"hello", 0o600)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("RUNN true", "not an instruction.*\n.*'run'"),
        ("ONBUILD RUN true", "not supported"),
        ("RUN", "needs arguments"),
        ("RUN --mount=type=secret,id=a,required true", "steps get no secrets"),
        ("RUN --mount=source=.env,target=/e true", r"\.env is not in"),
        ("RUN --mount=source=out,target=/o true", "leads out of the context"),
        ("RUN --mount=target=/ true", "mounted at /"),
        ("COPY --parents out/canary /", "leads out of the context"),
        ("RUN --network=host true", "default or none"),
        ("RUN <<EOF\ntrue", "never ends"),
        ("COPY --parents --from=busybox a b", "not supported with --from"),
        ("RUN --mount=type=cache,from=busybox,target=/c true", "from= is not supported"),
        ("COPY --chown=a --chown=b a b", "--chown is given twice"),
        ("COPY --chmod=u+q a b", "octal"),
        ("COPY a", "a source and a target"),
        ("COPY gone /", "gone is not in"),
        ("COPY .env /", r"(?s)\.env is not in.*dockerignore"),
        ("COPY ../a /", "outside the context"),
        ("COPY out/canary /", "leads out of the context"),
        ("COPY a a /file", "must be a folder"),
        ("COPY --from=busybox /gone /", "No such file"),
        ("COPY --from=3 a b", "no stage 3"),
        ("COPY --from=absent a b", "No stored image has that name"),
        ("COPY --from=later a b\nFROM host AS later\nCOPY --from=0 a b", "comes after this one"),
        ("COPY --chown=ghost a b", "no user 'ghost'"),
        ("ADD https://example.com/a.git#v1 /", "git is not supported"),
        ("ADD --checksum=sha256:0 a /", "which is a URL"),
        ("ADD dots.tar /a", "outside its root"),
        ("ENV A", "NAME=VALUE"),
        ('ENV A="b', 'closing " is missing'),
        ('ENV A="${B:?set it}"', "B needs a value: set it"),
        ("ENV A=${B:0:1}", "not a substitution"),
        ("SHELL bash -c", "takes a list"),
        ("FROM --platform=linux/s390x busybox", "not linux/s390x"),
        ("FROM $UNSET", "name is empty"),
        ("FROM a b", "FROM takes"),
    ],
)
def test_a_mistake_is_named_with_its_line(recipe, tmp_path, tmp_path_factory, line, message):
    (tmp_path / "out").symlink_to(outside := tmp_path_factory.mktemp("outside"))
    (outside / "canary").touch()
    files = {"a": "", ".env": "", ".dockerignore": ".env", "dots.tar": tar(entry("../../a"))}
    with pytest.raises((InvalidRequestError, ImageError), match=message) as raised:
        recipe(f"FROM \\\n  busybox\n\n{line}\n", files).build()
    assert raised.value.message.startswith("Dockerfile, line 4: ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no FROM"),
        ("RUN true", "line 1: only ARG"),
        ("FROM host".encode("utf-16"), "not UTF-8"),
        ("#" * (2 << 20), "at most 1 MiB"),
        ("FROM host\n" + "USER a\n" * 3000, "over 2000 instructions"),
        ("FROM host\nENV A=" + "${A:-" * 999, "nest too deeply"),
        ("FROM host\nENV A=ab\n" + "ENV A=$A$A\n" * 60, "longer than 128 KiB"),
        (
            "FROM host AS s0\n" + "".join(f"FROM s{n} AS s{n + 1}\n" for n in range(900)),
            "100 stages",
        ),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_past_a_limit_is_refused(recipe, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        recipe(text).build()


def test_the_python_data_image_that_we_ship():
    with Room(image=Image.from_dockerfile(PROJECT / "images/python-data")) as room:
        cell = room.run(
            "import pandas as pd\n"
            "pd.DataFrame({'n': [1, 2]}).to_parquet('a'); pd.read_parquet('a').to_excel('a.xlsx')\n"
            "pd.read_excel('a.xlsx').n.plot(); int(pd.read_excel('a.xlsx').n.sum())"
        )
        assert (cell.value, cell.stderr) == (3, "") and "image/png" in cell.outputs[0]


def test_the_node_image_that_we_ship():
    need("npm")
    with Room(image=Image.from_dockerfile(PROJECT / "images/node")) as room:
        room.write_file("a.ts", "const n:number=6*7;console.log(n)")
        assert (
            sh(room, "tsx a.ts && prettier a.ts") == "42\nconst n: number = 6 * 7;\nconsole.log(n);"
        )


SERVICE = """FROM busybox AS base
CMD ["inherited"]
HEALTHCHECK CMD false
FROM base
RUN echo 'crew:x:77:app' >>/etc/group && ! command -v sudo
USER app
RUN sudo mkdir -m 770 /srv && /usr/bin/sudo chgrp crew /srv && touch /srv/by-group
USER root
RUN ! command -v sudo && touch /usr/bin/sudo && chmod 4755 /usr/bin/sudo
RUN su app -c 'sudo id -u' >/srv/replaced
USER app
WORKDIR /srv
ENV WHO=service
STOPSIGNAL quit
HEALTHCHECK --interval=1h CMD test -e ready
ENTRYPOINT echo $WHO $0 $(id -G) $(cat replaced); touch ready; exec sleep 600
"""


def test_steps_have_sudo_and_groups_and_rooms_run_the_entrypoint(recipe, needs_root_user):
    image = recipe(SERVICE).build()
    assert (image.config.cmd, image.config.stop_signal) == ((), "quit")
    with Room(image=image.id, entrypoint=True) as room:
        assert next(iter(room.attach("entrypoint"))) == "service /bin/sh 600 77 0\n"
        assert "sudo=True" in room.exec("sudo id").stderr
    with Room(image=image.id, sudo=True) as room:
        assert sh(room, "sudo id -u; /usr/bin/sudo -i pwd; sudo -s echo '$SUDO_USER'").split() == [
            *("0", "/root", "app")
        ]
    with Room(image=recipe(f"FROM scratch\nCOPY --from={image.id} /usr/bin/sudo /own")) as room:
        assert room.stat("/own").type == "file"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((f"{name} {{}}", "longer than 128 KiB") for name in ("ENTRYPOINT", "CMD", "USER")),
        ("HEALTHCHECK CMD {}", "longer than 128 KiB"),
        ('CMD ["a\\u0000"]', "cannot be used"),
        ('SHELL ["\\ud800"]', "cannot be used"),
        ("STOPSIGNAL SIGNONE", "no signal"),
    ],
)
def test_what_an_image_could_not_store_is_refused_with_its_line(recipe, line, cause):
    with pytest.raises(InvalidRequestError, match=f"line 2: .*{cause}"):
        recipe(f"FROM busybox\n{line.format('x' * 140_000)}\n").build()


def test_a_compose_build_may_be_inline_and_have_arguments_to_spare(tmp_path):
    (tmp_path / "file").write_text("copied ")
    inline = "FROM busybox AS first\nARG USED\nCOPY file /\nRUN echo $$USED >> /file\nFROM scratch"
    build = {"dockerfile_inline": inline, "args": {"USED": "used", "SPARE": 1}, "target": "first"}
    with Compose({"services": {"a": {"build": build}}}, folder=tmp_path) as services:
        assert services["a"].exec("cat /file").stdout == "copied used\n"
