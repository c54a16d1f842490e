"""The stored format: bytes to values and back, with no I/O. See docs/format.md."""
