"""python -m _sandroom.database ENGINE PAGE_BYTES MEMORY_BYTES [POSTGRES_PROGRAMS]."""

import os
import sys

from _sandroom.database import CLUSTER, SOCKETS

_MAX_BUFFERS = 128 << 20


def start_postgres(programs: str, memory: int) -> int:
    for stale in (f"{CLUSTER}/postmaster.pid", f"{SOCKETS}/.s.PGSQL.5432.lock"):
        if os.path.exists(stale):
            os.unlink(stale)
    buffers = min(memory // 8, _MAX_BUFFERS) if memory else _MAX_BUFFERS
    argv = [f"{programs}/postgres", "-D", CLUSTER, "-k", SOCKETS, "-B", f"{buffers >> 10}kB"]
    no_stdin = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    return os.posix_spawn(argv[0], argv, os.environ, file_actions=[no_stdin])


name, page_size, memory = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
# PostgreSQL is started first, so that it gets ready while the rest is imported.
postmaster = start_postgres(sys.argv[4], memory) if name == "postgres" else 0

from _sandroom.database.serving import serve  # noqa: E402
from _sandroom.database.session import Engine  # noqa: E402

engine: Engine
if name == "postgres":
    from _sandroom.database.postgres import Postgres

    engine = Postgres(sys.argv[4], postmaster, page_size)
elif name == "sqlite":
    from _sandroom.database.sqlite import Sqlite

    engine = Sqlite()
else:
    from _sandroom.database.duck import Duck

    engine = Duck(memory)
serve(engine, page_size)
