"""Parts of Sandroom together, with real rooms, servers and clients."""
