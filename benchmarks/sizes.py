"""Cases run at the real sizes, or at toy sizes that exercise the same code on a CPU."""

from dataclasses import dataclass

import rtcwm_jax as rj


@dataclass(frozen=True)
class Sizes:
    geometry: rj.Geometry
    head_rows: int
    long_head_rows: int
    duv_rows: int
    audio_rows: int
    heads: int
    dim: int
    self_forcing_block_rows: int
    self_forcing_blocks: int
    self_forcing_heads: int
    frame_grid: tuple[int, int]  # Self-Forcing's, whose blocks have 3 frames
    prefill_rows: int
    prefill_heads: int
    prefill_kv_heads: int
    matmul_side: int
    shrink: int  # divides the rows of shapes that are written out in their cases
    image: tuple[int, int]
    wan: rj.models.WanConfig
    trained_blocks: int  # Without remat, all of Wan's blocks would not fit.
    h3: rj.models.H3Config
    h3_grid: tuple[int, int]
    proxy_grid: tuple[int, int]
    originals: bool = False  # whether the PyTorch originals can be imported, to be timed as well


REAL = Sizes(
    geometry=rj.Geometry(),
    head_rows=3655,
    long_head_rows=17308,
    duv_rows=1980,
    audio_rows=340,
    heads=56,
    dim=128,
    self_forcing_block_rows=4680,
    self_forcing_blocks=7,
    self_forcing_heads=12,
    frame_grid=(30, 52),
    prefill_rows=4096,
    prefill_heads=32,
    prefill_kv_heads=8,
    matmul_side=8192,
    shrink=1,
    image=(1080, 1920),
    wan=rj.models.WanConfig(),
    trained_blocks=4,
    h3=rj.models.H3Config(),
    h3_grid=(24, 42),
    proxy_grid=(6, 11),
)

SMALL = Sizes(
    geometry=rj.Geometry(frame_rows=30),
    head_rows=37,
    long_head_rows=173,
    duv_rows=60,
    audio_rows=6,
    heads=2,
    dim=32,
    self_forcing_block_rows=90,
    self_forcing_blocks=7,
    self_forcing_heads=2,
    frame_grid=(5, 6),
    prefill_rows=200,
    prefill_heads=4,
    prefill_kv_heads=2,
    matmul_side=64,
    shrink=128,
    image=(54, 96),
    wan=rj.models.WanConfig(features=64, ffn_features=96, heads=2, blocks=2, text_features=16, text_len=8),
    trained_blocks=1,
    h3=rj.models.H3Config(
        features=48,
        ffn_features=64,
        heads=2,
        head_dim=32,
        blocks=2,
        refiner_blocks=1,
        text_features=16,
        rope_dims=24,
    ),
    h3_grid=(5, 6),
    proxy_grid=(1, 2),
)
