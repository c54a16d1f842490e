"""Seeds of the slow property tests, chosen by pairwise coverage.

Each tuple is a subset of a range that draws every pair of values, of the named parameters, that
the whole range draws. A corpus of under four samples is paired only with limits and ranks.
After a change to what a test draws, replace its tuple with the range, or select again.
"""

# Of range(150): every draw of `make_random_case`, ranks and workers.
EPOCH_SEEDS = (
    1, 2, 6, 8, 9, 11, 15, 21, 22, 26, 28, 32, 34, 49, 53, 55, 57, 58, 59, 63, 65, 67, 70, 71, 72,
    75, 77, 78, 79, 82, 85, 90, 91, 98, 99, 102, 110, 111, 114, 116, 131, 140, 141, 142, 144, 145,
    146, 147,
)  # fmt: skip
# Of range(120): corpus size, block size, order, window, limits and chain length.
RESUME_SEEDS = (
    1, 2, 3, 5, 6, 7, 8, 9, 11, 14, 15, 23, 28, 39, 47, 48, 50, 54, 56, 59, 63, 64, 67, 69, 70, 79,
    82, 85, 87, 93, 94, 99, 102, 105, 106, 116,
)  # fmt: skip
# Of range(70): corpus size, order, window, limits and global_batches.
GLOBAL_BATCHES_SEEDS = (
    0, 1, 2, 3, 5, 6, 7, 9, 11, 12, 15, 17, 19, 20, 21, 22, 23, 26, 28, 29, 32, 34, 36, 37, 39, 46,
    47, 48, 49, 54, 55, 57, 59, 60, 61, 62, 63, 64, 67, 68,
)  # fmt: skip
# Of range(60): epoch_samples, limits, window and the smallest source's weight.
MIX_SEEDS = (0, 3, 6, 14, 18, 25, 28, 34, 35, 38, 44, 45, 47, 48, 51, 53, 54, 56, 57)
# Of range(28): options, one_source_per_batch and window.
SCHEDULE_SEEDS = (1, 5, 7, 9, 10, 12, 13, 16, 17, 18, 20, 21, 22, 25)
# Of range(24): options, function and window.
AUGMENT_SEEDS = (1, 2, 3, 6, 10, 11, 12, 16, 17, 19, 20, 21)
