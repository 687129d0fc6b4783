"""Runs a database inside a room. src/sandroom/workloads/databases/driver.py is the other end."""

FOLDER = "/workspace"
CLUSTER = f"{FOLDER}/postgres"
SOCKETS = "/dev/shm"  # a fork takes nothing from here
