"""The soak's command line."""

import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import click

import sandroom
from support.soak.door_work import listening
from support.soak.host import adopt_orphans, enter_mount_namespace, small_home
from support.soak.run import Run
from support.soak.server import SoakedServer


@click.command(context_settings={"show_default": True})
@click.argument("lifecycles", default=100_000)
@click.option("--faults", default=14, help="How many strike in the last stage.")
@click.option("--seed", default=1, help="Of the work, and of the faults' order and moments.")
@click.option("--clients", default=6, help="How many tasks run at once.")
@click.option("--microvm", is_flag=True, help="Try that wall too, at each start of the server.")
@click.option("--log", type=Path, help="Keep the server's log in this file.")
def main(lifecycles, faults, seed, clients, microvm, log):
    """Soaks a server until LIFECYCLES rooms have been made, used and closed.

    It exits with 1 after an error that no fault explains, a lost write or a leak. SIGINT or
    SIGTERM ends it early, with its report.
    """
    if os.geteuid():
        raise click.UsageError("Only root can mount the disk that the soak fills.")
    enter_mount_namespace()
    adopt_orphans()
    warnings.simplefilter("ignore", sandroom.SandroomWarning)
    with (
        tempfile.TemporaryDirectory(prefix="sandroom-soak-") as folder,
        small_home(Path(folder)) as home,
        SoakedServer(home, log or Path(folder, "log"), microvm) as server,
        listening() as listener,
    ):
        run = Run(server, listener, seed, clients)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: run.stop_early())
        run.go(lifecycles, faults)
    sys.exit(bool(run.tally.failures))
