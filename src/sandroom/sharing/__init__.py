"""Rooms that other processes of this user can reach, through the RPC server in this process."""
