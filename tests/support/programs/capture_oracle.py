"""Holds chains of incremental captures against the overlay that they were taken from.

capture_oracle.py FOLDER PROGRAM SEEDS, as root of a mount namespace of its own. PROGRAM is built
from layer_calls.c.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import ExitStack, nullcontext

from overlay_oracle import LIBC, OWNERS, mounted, new_folder, overlay, packed, unpacked
from random_trees import change, change_quietly, describe


def stored(program, words, fds=()):
    """Lists and stores a layer. Returns its folder, and what was printed about it."""
    listing = subprocess.check_output([program, "layer", *words], pass_fds=fds)
    command = [program, "store-layer", folder := new_folder(), f"{1 << 30} 1000", f"{OWNERS:d}"]
    return folder, json.loads(subprocess.check_output(command, input=listing))


class Room:
    """An overlay, with what its captures need from one to the next."""

    def __init__(self, program, lowers, opened, is_watched):
        self.program, self.lowers, self.layers, self.token = program, lowers, [], 0
        self.upper = os.path.abspath(new_folder())
        self.root = opened.enter_context(overlay(lowers, self.upper))
        self.index = opened.enter_context(tempfile.TemporaryFile(dir=".")).fileno()  # noqa: SIM115
        self.watcher = LIBC.inotify_init1(os.O_NONBLOCK) if is_watched else -1
        self.mappings = []
        opened.callback(self.mappings.clear)

    def capture(self):
        words = [f"source={self.upper}", f"view={self.root}", f"index={self.index}"]
        words += [f"watcher={self.watcher}", "watches=1000"]
        words += [f"since={self.token}", f"token={self.token + 1}"]
        folder, facts = stored(self.program, words, {self.index, self.watcher} - {-1})
        self.token += 1
        self.layers = [folder] if facts["is_whole"] else [*self.layers, folder]
        return facts


def reworked(program, layers, rng):
    """Merges some of the layers, or takes one through an archive. They must then show the same."""
    start = rng.randrange(len(layers))
    if rng.random() < 0.5:
        end = rng.randint(start + 1, len(layers))
        folder, _ = stored(program, [f"source={layer}" for layer in reversed(layers[start:end])])
    else:
        with tempfile.TemporaryFile(dir=".") as archive:
            packed(layers[start], archive)
            folder, end = unpacked([archive], is_base=False), start + 1
    return [*layers[:start], folder, *layers[end:]]


def check(program, seed, opened):
    """Returns how many of its captures were differences."""
    rng, differences = random.Random(seed), 0
    os.mkdir(f"{(base := new_folder())}/top")
    saved, room = [[base]], None
    for step in range(12):
        if not room or rng.random() < 0.15:  # a fork, or a restore from the middle
            room = Room(program, rng.choice(saved), opened, is_watched=seed % 5 != 1)
        top = f"{room.root}/top"
        if step < 2 or rng.random() < 0.6:
            change(top, rng.random(), owners=OWNERS, closes=True)
        if rng.random() < 0.8:
            change_quietly(top, rng.random(), room.mappings)
        differences += not room.capture()["is_whole"]
        if rng.random() < 0.2:
            assert room.capture()["entries"] == 0, "nothing had changed"
        if rng.random() < 0.25:
            room.layers = reworked(program, room.layers, rng)
        saved.append(room.lowers + room.layers)
        with overlay(saved[-1]) as copy:
            found, expected = describe(f"{copy}/top"), describe(top, upper=f"{room.upper}/top")
        differing = [name for name in found | expected if found.get(name) != expected.get(name)]
        assert not differing, [(name, found.get(name), expected.get(name)) for name in differing]
    return differences


def main(folder, program, seeds):
    differences = 0
    for seed in range(int(seeds)):
        os.chdir(folder)
        on_disk = seed % 3 == 2
        with nullcontext(folder) if on_disk else mounted("tmpfs") as scratch, ExitStack() as opened:
            os.chdir(scratch)
            try:
                differences += check(program, seed, opened)
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
    print(differences)


if __name__ == "__main__":
    main(*sys.argv[1:])
