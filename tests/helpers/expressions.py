"""Random masks of every kind, and expressions over them, each beside its pairs spelled out in NumPy."""

from typing import Any, NamedTuple

import numpy as np

import rtcwm_jax as rj
from tests.helpers.attention import TOY, dense_runs, dense_span

ROWS, BATCH, HEADS = 180, 2, 2
Q, KV = np.ogrid[:ROWS, :ROWS]


class Spelled(NamedTuple):
    mask: Any
    pairs: Any  # It broadcasts to [batch, heads, rows, rows], and is ignored in the padding.
    real: Any = ROWS  # This counts the rows before the padding, for all samples or for each.

    @property
    def dense(self):
        inside = np.maximum(Q, KV) < np.reshape(self.real, (-1, 1, 1, 1))
        return np.broadcast_to(self.pairs & inside, self.mask.shape)

    def __and__(self, other):
        return Spelled(self.mask & other.mask, self.pairs & other.pairs, np.minimum(self.real, other.real))

    def __or__(self, other):
        return Spelled(self.mask | other.mask, self.pairs | other.pairs, np.minimum(self.real, other.real))

    def __invert__(self):
        return Spelled(~self.mask, ~self.pairs, self.real)


def dense_frames(frame_rows, chunks, window=None, sink=0, forced=False):
    frames = sum(chunks)
    sees = np.zeros((2 * frames, 2 * frames), bool)
    for end, size in zip(np.cumsum(chunks), chunks, strict=True):
        own, noisy = slice(end - size, end), slice(frames + end - size, frames + end)
        sees[own, own] = sees[noisy, noisy] = True
        for earlier in range(end - size):
            if window is None or earlier < sink or earlier >= end - (window - sink):
                sees[own, earlier] = sees[noisy, earlier] = True
    return (sees if forced else sees[:frames, :frames]).repeat(frame_rows, 0).repeat(frame_rows, 1)


def _cut(rng, total, parts):
    return np.diff(np.sort(rng.integers(0, total + 1, parts - 1)), prepend=0, append=total)


def _padded_lengths(rng, parts):
    return np.stack([_cut(rng, rng.choice([ROWS, 128, rng.integers(ROWS)]), parts) for _ in range(BATCH)])


def _padded(mask, lengths, allows):
    pairs = np.stack([dense_runs(x, x, allows, ROWS, ROWS) for x in lengths])[:, None]
    return Spelled(mask, pairs, lengths.sum(1))


def window(rng):
    left, right = rng.choice([None, 0, 1, 31, 32, 70, 10**12], 2)
    pairs = (left is None or left >= Q - KV) & (right is None or right >= KV - Q) & (Q + KV >= 0)
    return Spelled(rj.masks.window(ROWS, left, right), pairs)


def frames(rng):
    forced, sink = rng.random() < 0.5, int(rng.choice([0, 0, 1, 4]))
    chunks = [int(n) for n in _cut(rng, 10 if forced else 20, 6) if n]
    reach = rng.choice([None, sink + 1, sink + 5])
    build = rj.masks.teacher_forcing if forced else rj.masks.block_causal
    return Spelled(build(9, chunks, window=reach, sink=sink), dense_frames(9, chunks, reach, sink, forced))


def documents(rng):
    lengths = _cut(rng, ROWS, 5)
    return Spelled(rj.masks.documents(lengths), dense_runs(lengths, lengths, np.eye(5)))


def runs(rng):
    lengths, allows = _cut(rng, ROWS, 4), rng.random((4, 4)) < 0.6
    return Spelled(rj.run_mask(lengths, allows), dense_runs(lengths, lengths, allows))


def padded_documents(rng):
    lengths = _padded_lengths(rng, 5)
    return _padded(rj.masks.documents(lengths, capacity=ROWS), lengths, np.eye(5))


def segments(rng):
    stretch = np.stack([np.repeat(np.arange(6), _cut(rng, ROWS - 6, 6) + 1) for _ in range(BATCH)])
    return Spelled(
        rj.masks.documents(segment_ids=-stretch), (stretch[:, :, None] == stretch[:, None])[:, None]
    )


def returning_ids(rng):
    stretch = np.stack([np.repeat(np.arange(6), _cut(rng, ROWS - 6, 6) + 1) for _ in range(BATCH)])
    ids = stretch % rng.integers(2, 5) * 2**32  # All 64 bits count.
    return Spelled(rj.masks.documents(segment_ids=ids), (ids[:, :, None] == ids[:, None])[:, None])


def padded_runs(rng):
    lengths, allows = _padded_lengths(rng, 3), rng.random((3, 3)) < 0.6
    return _padded(rj.run_mask(lengths, allows, capacity=ROWS), lengths, allows)


def staircase_of_runs(rng):
    lengths = _padded_lengths(rng, 20)
    allows = np.tri(20, k=rng.integers(3), dtype=bool) & ~np.tri(20, k=-rng.integers(1, 9), dtype=bool)
    return _padded(rj.run_mask(lengths, allows, capacity=ROWS), lengths, allows)


def few_seen_runs(rng):
    lengths, allows = _padded_lengths(rng, 40), np.zeros((40, 40), bool)
    allows[rng.integers(40, size=3), rng.integers(40, size=3)] = True
    return _padded(rj.run_mask(lengths, allows, capacity=ROWS), lengths, allows)


def span(rng):
    head = rng.integers(1, 60)
    mask = rj.df_mask(head, 12, 5, 2, geometry=TOY, capacity=ROWS)
    return Spelled(mask, dense_span(head, 12, 5, 2, capacity=ROWS), head + 117)


def selection(rng):
    block_q, block_kv = rng.choice([[32, 16], [64, 64], [50, 7]])
    keep = rng.random((1, HEADS, -(-ROWS // block_q), -(-ROWS // block_kv))) < 0.6
    return Spelled(
        rj.BlockSelection(keep, block_q, block_kv, ROWS, ROWS), keep[:, :, Q // block_q, KV // block_kv]
    )


def _rule(b, h, q, kv):
    return ((q - kv) % (2 + h) == 0) & (abs(q - kv) < 70) | (kv < 40 * b) | (q > 150)


def rule(rng, made={}):  # noqa: B006
    batch, heads = [(1, 1), (BATCH, HEADS)][rng.integers(2)]
    if batch not in made:
        shared = _rule if batch > 1 else lambda b, h, q, kv: _rule(0, 0, q, kv)
        made[batch] = rj.masks.from_function(shared, ROWS, batch=batch, heads=heads)
    return Spelled(made[batch], _rule(*np.ogrid[:batch, :heads, :ROWS, :ROWS]))


def array(rng):
    shape = [(BATCH, 1, 1, ROWS), (1, HEADS, ROWS, ROWS), (1, 1, ROWS, 1)][rng.integers(3)]
    pairs = rng.random(shape) < rng.choice([0.01, 0.5, 0.99])
    everything = rj.masks.window(ROWS, None, None)
    return Spelled(pairs & everything if rng.random() < 0.5 else ~everything | pairs, pairs)


STATIC = [window, frames, documents, runs]
TRACED = [
    padded_documents,
    segments,
    padded_runs,
    staircase_of_runs,
    few_seen_runs,
    span,
    selection,
    rule,
    array,
    returning_ids,
]


def expression(rng, kinds):
    """Combines one mask of each of `kinds` under random operators."""
    if len(kinds) == 1:
        result = kinds[0](rng)
    else:
        cut = rng.integers(1, len(kinds))
        left, right = expression(rng, kinds[:cut]), expression(rng, kinds[cut:])
        result = left & right if rng.random() < 0.55 else left | right
    return ~result if rng.random() < 0.25 else result
