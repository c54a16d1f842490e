"""The iterator, its workers and rank coordination. It reads data only through `EpochReader`."""
