"""Which samples make which batch of which step: pure functions of index, options, seed and epoch.

A saved state is only a step count, so the arithmetic here is part of the stored format. That
includes the order of random draws, of ties in sorts, and of floating-point operations. To change
any of it, raise `STATE_VERSION` and keep the earlier order (`read/legacy_orders.py`).

Terms:
    cost: The length of a sample's longest row, in tokens.
    histogram: An array in which `counts[c]` samples have cost `c`.
    capacity: The number of samples in a batch whose longest sample has a given cost.
    weight: The fraction of a batch that samples take, in units of `1 / ONE_BATCH`.
    window: The blocks that are loaded, shuffled and sorted together.
    pool: The samples of a window that are sorted together.
    lane: The batches that one worker of one rank reads.
"""
