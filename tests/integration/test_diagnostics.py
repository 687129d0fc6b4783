"""What the `sandroom` logger says of a room's life."""

from sandroom import Room, Secret


def test_each_step_is_logged_with_the_rooms_id_and_no_secret(caplog):
    caplog.set_level("DEBUG", "sandroom")
    with Room(secrets={"T": Secret("canary-1", ["a.example"])}, env={"K": "canary-2"}) as room:
        room.sleep()
        room.exec("true")
    steps = [line.removeprefix(f"Room {room.id} ") for line in caplog.messages if room.id in line]
    expected = "was granted, was launched by, is running, is ready, is sleeping, is running, "
    expected += "is closing, closes because, is gone"
    assert all(map(str.startswith, steps, expected.split(", "))) and len(steps) == 9
    assert "--unshare-pid" in steps[1] and "canary" not in caplog.text
