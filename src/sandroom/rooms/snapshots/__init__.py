"""Saves rooms as layers and checkpoints, and turns those back into what a room starts on."""
