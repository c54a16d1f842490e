"""Sampling from all segmentations of a Unigram model, vectorized over words.

A word's segmentations are the paths through a lattice, whose nodes are its characters and whose
edges are pieces. Most words are repeats, so the lattice is built once for each distinct word, and
then all words advance by one edge in each step.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardstream.augment.words import PairTable, WordSampler
from shardstream.format.block import Column
from shardstream.plan.rng import hash_integers
from shardstream.ragged import Array, compute_offsets, downcast_unsigned

# Probabilities are fixed-point integers, so that machines agree even if the last bits of their
# logarithms differ.
_PROBABILITY_BITS = 20


class _Lattice(NamedTuple):
    """The edges of some words. Those that start at one character are consecutive."""

    first_edges: Array  # by character
    thresholds: Array  # by edge: the cumulative probability among the edges of its character
    targets: Array  # by edge: the character that it leads to, or -1 at the end of the word
    piece_ids: Array  # by edge


class UnigramSampler(WordSampler):
    """Draws each segmentation with a probability proportional to `exp(alpha * score)`.

    Args:
        pieces: The id of each piece.
        scores: By id, the log probability of the piece.
        alpha: The inverse temperature.
    """

    def __init__(self, pieces: Mapping[str, int], scores: Sequence[float], alpha: float) -> None:
        # If every character of a piece is a piece too, a path can continue from any character.
        pieces = {piece: i for piece, i in pieces.items() if pieces.keys() >= set(piece)}
        super().__init__({token_id: list(map(ord, piece)) for piece, token_id in pieces.items()})
        self._scores = alpha * np.array(scores)

        # A trie, in which node `n` is the `n`th distinct prefix of a piece, and the root is last.
        # The root's number equals `self._trie.missing`, and it has no piece id.
        prefixes = dict.fromkeys(piece[: n + 1] for piece in pieces for n in range(len(piece)))
        nodes = {prefix: node for node, prefix in enumerate([*prefixes, ""])}
        transitions = np.array([(nodes[prefix[:-1]], ord(prefix[-1])) for prefix in prefixes])
        self._trie = PairTable(*transitions.T)
        self._root = len(prefixes)
        self._node_piece_ids = np.array([pieces.get(prefix, -1) for prefix in nodes], np.int32)

    def _sample(self, words: Column, keys: Array) -> tuple[Array, Column]:
        symbol_counts = self._count_symbols(words)
        rows = np.flatnonzero(symbol_counts > 1)
        if not len(rows):
            return rows, Column(rows, rows)
        distinct_rows, word_indices = _deduplicate_words(words, rows)
        text = self._expand_to_symbols(words.take(distinct_rows), symbol_counts[distinct_rows])
        lattice = self._build_lattice(text)
        return rows, _sample_paths(lattice, text.bounds[word_indices], keys[rows])

    def _find_edges(
        self, text: Column, positions: Array, remaining_counts: Array
    ) -> tuple[Array, Array, Array]:
        """Find the pieces that start at each of `positions` in `text.values`, longest first.

        Args:
            text: The characters of each word.
            positions: Indices of characters.
            remaining_counts: By position, the number of characters from there to the word's end.

        Returns:
            The number of pieces at each position, and the length and the id of each piece.
        """
        active = np.arange(len(positions))
        nodes = np.full(len(positions), self._root)
        edge_counts = np.zeros(len(positions), np.int32)
        # By piece length: the positions with such a piece, its rank among theirs, and its id.
        matches: list[tuple[Array, Array, Array]] = []
        while len(active):
            nodes = self._trie.find(nodes, text.values.take(positions + len(matches)))
            node_ids = self._node_piece_ids.take(nodes)
            hits = np.flatnonzero(node_ids >= 0)
            matched = active.take(hits)
            ranks = edge_counts.take(matched) + 1
            edge_counts[matched] = ranks
            matches.append((matched, ranks, node_ids.take(hits)))

            can_extend = (nodes != self._trie.missing) & (remaining_counts > len(matches))
            unfinished = np.flatnonzero(can_extend)
            active = active.take(unfinished)
            nodes = nodes.take(unfinished)
            positions = positions.take(unfinished)
            remaining_counts = remaining_counts.take(unfinished)

        # Matches were found shortest first, so their ranks count back from each position's end.
        edge_stops = compute_offsets(edge_counts)[1:]
        lengths, piece_ids = np.empty((2, edge_stops[-1]), np.int32)
        for length, (matched, ranks, matched_ids) in enumerate(matches, 1):
            edges = edge_stops.take(matched) - ranks
            piece_ids[edges] = matched_ids
            lengths[edges] = length
        return edge_counts, lengths, piece_ids

    def _build_lattice(self, text: Column) -> _Lattice:
        """Return the lattice of the words of `text`, by the backward algorithm."""
        character_count = len(text.values)
        word_stops = text.bounds[1:].repeat(np.diff(text.bounds))
        remaining_counts = downcast_unsigned(word_stops - np.arange(character_count))
        # Characters are ordered by their distance from the word's end, so that every edge leads to
        # a character of an earlier group.
        positions = np.argsort(remaining_counts, kind="stable")
        remaining_counts = remaining_counts.take(positions)
        edge_counts, lengths, piece_ids = self._find_edges(text, positions, remaining_counts)
        targets = positions.repeat(edge_counts) + lengths
        targets[lengths == remaining_counts.repeat(edge_counts)] = -1
        scores = self._scores.take(piece_ids)
        edge_bounds = compute_offsets(edge_counts)

        # By character: the log of the total weight of all paths from it. Index -1 stays 0.
        log_totals = np.zeros(character_count + 1)
        probabilities = np.empty(len(piece_ids), np.int64)
        group_bounds = compute_offsets(np.bincount(remaining_counts)[1:])
        for start, stop in pairwise(group_bounds.tolist()):
            edges = slice(edge_bounds[start], edge_bounds[stop])
            counts = edge_counts[start:stop]
            edge_starts = edge_bounds[start:stop] - edges.start
            log_weights = scores[edges] + log_totals.take(targets[edges])
            # A log-sum-exp over the edges of each character.
            max_log_weights = np.maximum.reduceat(log_weights, edge_starts)
            weights = np.exp(log_weights - max_log_weights.repeat(counts))
            totals = np.add.reduceat(weights, edge_starts)
            log_totals[positions[start:stop]] = max_log_weights + np.log(totals)
            probabilities[edges] = weights * (2**_PROBABILITY_BITS / totals).repeat(counts) + 0.5

        cumulative = compute_offsets(probabilities)
        thresholds = cumulative[1:] - cumulative.take(edge_bounds[:-1]).repeat(edge_counts)
        # Each character's last edge absorbs the rounding error.
        thresholds[edge_bounds[1:] - 1] = 2**_PROBABILITY_BITS
        first_edges = np.empty(character_count, np.int64)
        first_edges[positions] = edge_bounds[:-1]
        return _Lattice(first_edges, thresholds, targets, piece_ids)


def _sample_paths(lattice: _Lattice, positions: Array, keys: Array) -> Column:
    """Return the piece ids of one path from each of the characters `positions`, drawn by `keys`."""
    first_edges, thresholds, targets, piece_ids = lattice
    word_count = len(positions)
    active = np.arange(word_count)
    # By step: the words that have not ended yet, and the id of their next piece.
    steps: list[tuple[Array, Array]] = []
    while len(active):
        random_bits = hash_integers(np.array([len(steps)]), keys) >> np.uint64(
            64 - _PROBABILITY_BITS
        )
        draws = random_bits.view(np.int64)
        # A linear search for each word's first edge whose threshold exceeds its draw.
        edges = first_edges.take(positions)
        searching = np.flatnonzero(thresholds.take(edges) <= draws)
        while len(searching):
            edges[searching] += 1
            searching = searching[thresholds.take(edges[searching]) <= draws[searching]]
        steps.append((active, piece_ids.take(edges)))

        positions = targets.take(edges)
        unfinished = np.flatnonzero(positions >= 0)
        active = active.take(unfinished)
        keys = keys.take(unfinished)
        positions = positions.take(unfinished)

    # Transpose from steps to words. A word's length is the last step in which it was active.
    lengths = np.zeros(word_count, np.int64)
    for step, (words, _) in enumerate(steps, 1):
        lengths[words] = step
    bounds = compute_offsets(lengths)
    values = np.empty(bounds[-1], np.int32)
    for step, (words, ids) in enumerate(steps):
        values[bounds.take(words) + step] = ids
    return Column(values, lengths)


def _deduplicate_words(words: Column, rows: Array) -> tuple[Array, Array]:
    """Return a row for each distinct word among `rows`, and each word's index into those rows."""
    # Arrow hashes each word as one binary value.
    buffers = [None, pa.py_buffer(words.bounds * words.values.itemsize), pa.py_buffer(words.values)]
    binary_words = pa.Array.from_buffers(pa.large_binary(), len(words), buffers)
    encoded = binary_words.take(rows).dictionary_encode()
    word_indices = encoded.indices.to_numpy()
    distinct_rows = np.empty(len(encoded.dictionary), np.int64)
    distinct_rows[word_indices] = rows
    return distinct_rows, word_indices
