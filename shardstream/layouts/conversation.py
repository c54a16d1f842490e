"""Shortening a rendered conversation without removing the special tokens of its turns."""

import numpy as np

from shardstream.ragged import Array

# The lengths that turns are shortened to, tried in order. Half of the first holds a role header.
_MIN_TURN_LENGTHS = (16, 8, 4, 2, 1, 0)
# An upper bound on the ids of a generation prompt, with the end of the turn before it.
_MAX_GENERATION_PROMPT_LENGTH = 32


def shorten_chat_prompt(ids: Array, length: int, eos_id: int | None) -> Array:
    """Return `length` of `ids` as `shorten_conversation` does, with the generation prompt whole."""
    # If turns end in another token than EOS, the start of the generation prompt is unknown.
    last_eos_index = int(np.flatnonzero(ids == eos_id).max(initial=0))
    tail_length = min(len(ids) - last_eos_index, _MAX_GENERATION_PROMPT_LENGTH, length)
    tail_start = len(ids) - tail_length
    head = shorten_conversation(ids[:tail_start], length - tail_length, eos_id)
    return np.concatenate([head, ids[tail_start:]])


def shorten_conversation(ids: Array, length: int, eos_id: int | None) -> Array:
    """Return exactly `length` of `ids`, which must be longer than that.

    A turn ends at `eos_id`. The first turn stays, because it holds BOS and the system prompt. The
    oldest other turns are removed, and a turn that is kept in part loses its middle.
    """
    turns = np.split(ids, np.flatnonzero(ids[:-1] == eos_id) + 1)
    opening_length = min(len(turns[0]), length // 2)
    later_length = len(ids) - len(turns[0])
    # Remove the oldest turns for as long as the rest still fills `length`.
    while len(turns) > 2 and opening_length + later_length - len(turns[1]) >= length:
        later_length -= len(turns.pop(1))

    # Each step is a turn's index, and the length down to which that turn may be shortened.
    steps = [(0, opening_length)]
    for min_length in _MIN_TURN_LENGTHS:
        steps += [(index, min_length) for index in (*range(1, len(turns)), 0)]
    turn_lengths = [len(turn) for turn in turns]
    excess = sum(turn_lengths) - length
    for index, min_length in steps:
        if not excess:
            break
        removed_count = min(max(turn_lengths[index] - min_length, 0), excess)
        turn_lengths[index] -= removed_count
        excess -= removed_count

    # Each turn keeps its head, with the role, and its tail, with EOS.
    parts = []
    for turn, turn_length in zip(turns, turn_lengths, strict=True):
        tail_length = turn_length // 2
        parts += [turn[: turn_length - tail_length], turn[len(turn) - tail_length :]]
    return np.concatenate(parts)
