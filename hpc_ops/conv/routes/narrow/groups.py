"""The tiles of csrc/conv/narrow/groups_*.cu, for 3x3 groups of 2, 4, 8 or 16 channels."""

from collections.abc import Iterator

from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
from hpc_ops.conv.routes.narrow.tiling import (
    Choice,
    Kernel,
    Setting,
    Work,
    choice,
    even_sides,
    finishes_slowly,
    moved,
    pitch_of,
    span_of,
)
from hpc_ops.runtime.layout import PACK_BYTES, ceil_div, round_up

_IMAGE_PRICES = (
    1.59,
    0,
    0.143,
    1.29,
    0,
    0.18,
    0,
    0.037,
    0,
    0,
    0.176,
    0,
    0.00231,
    1.14,
    0.361,
    0.00684,
)
_FORWARD = Kernel("conv_groups_forward", 3, _IMAGE_PRICES)
_INPUT_GRADIENT = Kernel("conv_groups_input_gradient", 3, _IMAGE_PRICES)
_WEIGHT_GRADIENT = Kernel(
    "conv_groups_weight_gradient",
    2,
    (
        2.9,
        0,
        0.194,
        0.841,
        0,
        0.0951,
        0,
        0.0223,
        0.181,
        0.0939,
        0,
        0,
        0.00531,
        0.961,
        0.525,
        0.0111,
    ),
)

_SLAB, _STRIP, _STRIP_PRODUCTS, _TEAMS = 64, 16, 72, 2
_MOST_STRIDE = 2


def takes(g: Geometry) -> bool:
    return (
        g.groups > 1
        and g.group_channels in (2, 4, 8, 16)
        and g.channels == g.filters
        and g.channels % 8 == 0
        and g.kernel_h == g.kernel_w == 3
        and max(g.stride_h, g.stride_w) <= _MOST_STRIDE
    )


def _tiles(batch: int, height: int, width: int) -> set[tuple[int, int, int]]:
    tiles = set()
    for columns in even_sides(width, (16, 32)):
        for pixels in (32, 64, 112, 160, 208, 256, 320):
            (rows,) = even_sides(height, (pixels // columns,))
            is_whole = (rows, columns) == (height, width)
            tiles.add((min(batch, pixels // (rows * columns)) if is_whole else 1, rows, columns))
    return tiles


def _choices(setting: Setting) -> Iterator[Choice]:
    _, problem, x_is_planar, y_is_planar = setting
    g, slabs = problem.geometry, ceil_div(problem.geometry.channels, _SLAB)
    extent, strides = (g.batch, g.out_height, g.out_width), (g.stride_h, g.stride_w)
    halo_is_planar, tile_is_planar = x_is_planar, y_is_planar
    if problem.kind == INPUT_GRADIENT:
        extent, strides = (g.batch, g.height, g.width), (1, 1)
        halo_is_planar, tile_is_planar = y_is_planar, x_is_planar
    weights = _SLAB * g.taps * g.group_channels
    for tile in _tiles(*extent):
        images, rows, columns = tile
        halo_rows = images * span_of(rows, strides[0], 3, g.dilation_h)
        halo_columns = span_of(columns, strides[1], 3, g.dilation_w)
        halo, gaps = halo_rows * halo_columns, halo_rows * ((columns - halo_columns) % 8)
        pixels = round_up(images * rows * columns, _STRIP)
        shared_bytes = (pixels + halo) * pitch_of(_SLAB) + (gaps + 1) * PACK_BYTES + 4 * pixels
        products, longest = (
            round_up(pixels // _STRIP, n) * _STRIP_PRODUCTS / 1e3 for n in (1, _TEAMS)
        )
        packed, single = moved(halo * _SLAB, not halo_is_planar)
        if problem.kind == WEIGHT_GRADIENT:
            more = moved(pixels * _SLAB, not tile_is_planar)
            work = Work(weights / 1e3, packed + more[0], single + more[1], products, longest)
            shared_bytes = max(shared_bytes, 4 * (weights + _SLAB))
            yield from choice(setting, _WEIGHT_GRADIENT, extent, tile, slabs, shared_bytes, work, 1)
        else:
            results = pixels * _SLAB / 1e3
            slow = finishes_slowly(problem) + tile_is_planar
            work = Work(weights / 1e3, packed + results, single, products, longest, results * slow)
            shared_bytes += 2 * weights + 4 * g.taps
            kernel = _FORWARD if problem.kind == FORWARD else _INPUT_GRADIENT
            yield from choice(setting, kernel, extent, tile, slabs, shared_bytes, work)


CHOICES = dict.fromkeys((FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT), _choices)
