"""The function that export.bin holds, and its arguments. Version 0.2 exported it with jax 0.10.2."""

import numpy as np

import rtcwm_jax as rj

ROWS = 24
GEOMETRY = rj.Geometry(frame_rows=2, chunk_frames=1, span_chunks=3, positions="frames")


def arguments():
    """Queries, and an object of every class that version 1 of the format has."""
    q = np.sin(np.arange(2 * ROWS * 2 * 4, dtype=np.float32)).reshape(2, ROWS, 2, 4)
    n, x, chunk, past = np.int32([3, 5]), q[:, :, 0], q[:, :2], np.tri(2, dtype=bool)
    lengths = np.stack([n, n + 9], 1)
    masks = [
        rj.df_mask(9, 6, 1, 4, first_chunk=1, static_sees_first=False, geometry=GEOMETRY),
        rj.df_mask(n, 6, 1, 2, first_chunk=3, static_sees_first=False, geometry=GEOMETRY, capacity=ROWS),
        rj.DenseDF(11, 6, 3, 2, geometry=GEOMETRY),
        rj.run_mask([5, 19], past, kv_lengths=[7, 17], labels=["a", "b"]),
        rj.run_mask(lengths, past, kv_lengths=lengths + 1, capacity=ROWS),
        rj.masks.window(ROWS, 4, 1),
        rj.masks.documents([5, 19]),
        rj.masks.documents(lengths, capacity=ROWS),
        rj.masks.documents(segment_ids=np.arange(ROWS)[None] // n[:, None]),
        rj.masks.teacher_forcing(2, [1, 2, 3], window=4, sink=1),
        rj.masks.from_function(lambda b, h, q, kv: (q - kv) % 3 == 0, ROWS),
        rj.masks.from_function(lambda b, h, q, kv: kv < 5 * (h + 1), ROWS, heads=2),
        rj.BlockSelection(np.tri(3, 6, dtype=bool)[None, None], 8, 4, ROWS, ROWS) | ~rj.masks.causal(ROWS),
    ]
    kv_cache = rj.KVCache.create(q, -q, proxy_chunk_rows=1, static_rows=n, geometry=GEOMETRY)
    rolling = rj.RollingCache.create(2, 2, 4, np.float32, frame_rows=2, window=4, sink=1)
    caches = [kv_cache.push_proxy(chunk, -chunk).push_video(chunk, -chunk), rolling.push(q, -q)]
    sizes = {"grid": (1, 2), "proxy_grid": (2, 1), "geometry": GEOMETRY}
    spans = [
        rj.pack_span(x[:, :5], x[:, :6], None, x[:, :4], head_rows=n, **sizes),
        rj.pack_span(x[:, :5], x[:, :2], None, None, static_sees_first=False, **sizes),
    ]
    return q, masks, caches, spans


def function(q, masks, caches, spans):
    chunk = q[:, :2]
    return (
        [rj.attention(q, q, q, masks[index]) for index in (1, 4)],
        [cache.attend(chunk, chunk, chunk) for cache in caches],
        [span.unpack(span.x) for span in spans],
        masks,
    )
