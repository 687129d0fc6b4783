"""The handles that programs use. Import them from `sandroom`."""
