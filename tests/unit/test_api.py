"""The shape of the public API and of the operation table."""

import inspect

import sandroom
from sandroom.api import errors, wire
from sandroom.api.operations.rooms import ReleaseRoom, RunOnce
from sandroom.api.operations.table import operations
from sandroom.api.settings import Settings
from sandroom.api.specs import RoomSpec
from sandroom.service.wiring import Wiring


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_all_lists_every_public_name():
    names = {
        name for name in [*vars(sandroom), *sandroom._LAZY_IMPORTS] if not name.startswith("_")
    }
    names = {n for n in names if not inspect.ismodule(getattr(sandroom, n))} - {"TYPE_CHECKING"}
    assert names == set(sandroom.__all__)


def test_sync_handles_have_every_async_method():
    for name in ("Room", "Process", "Watch", "Changes", "Agent"):
        assert public(getattr(sandroom, name)) == public(getattr(sandroom, f"Async{name}")) - {
            "start"
        }


def test_each_operation_has_a_handler_a_scope_a_docstring_and_its_own_route(tmp_path):
    table, wiring = operations(), Wiring(Settings(home=str(tmp_path)))
    assert all(map(wiring.dispatcher.handler_of, table))
    assert set(wiring.dispatcher._handlers) == {*table, ReleaseRoom}  # which has no route
    wiring.store.close()
    assert all(kind.scope and kind.__doc__ for kind in table)
    assert len({kind.route for kind in table}) == len(table)


def test_a_call_names_only_what_it_uses_so_that_an_older_server_takes_it():
    op = RunOnce(spec=RoomSpec(wall="isolate", seed=0), code="1")
    assert wire.params_of(op) == {"wall": "isolate", "seed": 0, "code": "1"}
    assert wire.operation_from(RunOnce, wire.params_of(op)) == op


def test_each_error_has_its_own_code():
    kinds = [k for k in vars(errors).values() if isinstance(k, type) and hasattr(k, "default_hint")]
    assert len({kind.code for kind in kinds}) == len(kinds)


def test_sync_database_handles_have_every_async_method():
    for name in ("Database", "Connection", "Transaction"):
        ours, theirs = (dir(getattr(sandroom, prefix + name)) for prefix in ("", "Async"))
        assert {n for n in {*ours} ^ {*theirs} if not n.startswith("_")} <= {"start", "engine"}
