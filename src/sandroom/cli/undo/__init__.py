"""`sandroom undo`: keeps a copy of a project from before each wrap, and takes the project back.

`snapshots` reads the project into the `store`, leaving out what `ignores` names. `recording` takes
one snapshot before a wrap and one after it, and keeps their difference as a step. `undoing` has
`planning` work out how to reverse a step, and `restoring` write that.

Git's folder is copied as files, like the rest. So no filter or setting of git's touches the bytes,
and the copy depends on nothing that the room can reach.
"""
