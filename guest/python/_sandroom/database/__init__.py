"""Runs a database inside a room. src/sandroom/workloads/databases/driver.py is the other end."""

FOLDER = "/workspace"
CLUSTER = f"{FOLDER}/postgres"
SOCKETS = "/dev/shm"  # a fork of the room does not copy this folder
