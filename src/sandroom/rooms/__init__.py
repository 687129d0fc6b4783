"""Rooms, from a request to the teardown, on any wall.

`resolve` turns a request into a `record`. `factory` admits it, has `launch` start it, opens its
doors and enters it in the `registry`. `lifecycle` has the states that it then passes through.
"""
