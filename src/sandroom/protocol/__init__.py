"""The host's end of the protocol with roomd: frames, streams and connections."""
