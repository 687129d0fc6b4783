import socket

from sandroom.verify.listeners import Listener


def test_a_connection_counts_before_and_after_it_is_accepted():
    with Listener() as listener:
        assert not listener.was_reached
        socket.create_connection(listener.server_address).close()
        assert listener.was_reached
        listener.handle_request()
        assert listener.was_reached
