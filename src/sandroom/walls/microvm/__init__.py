"""The microVM wall: QEMU's microvm machine, in a jail."""
