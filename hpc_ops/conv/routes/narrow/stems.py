"""The tiles of csrc/conv/narrow/stem_*.cu, for one group of at most four channels."""

from collections.abc import Iterator
from itertools import product

from hpc_ops.conv.geometry import Geometry
from hpc_ops.conv.problem import FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
from hpc_ops.conv.routes.narrow.tiling import (
    WARPS,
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
from hpc_ops.runtime.layout import ceil_div, round_up

_FORWARD = Kernel(
    "conv_stem_forward",
    2,
    (
        2.26,
        0.00444,
        0.0933,
        0.972,
        0,
        0.0808,
        0.247,
        0,
        0.0192,
        0.316,
        0.184,
        0.25,
        0,
        0.238,
        0.506,
        0,
    ),
)
_INPUT_GRADIENT = Kernel(
    "conv_stem_input_gradient",
    3,
    (
        2.07,
        0.0325,
        0.179,
        0.672,
        0.0206,
        0.127,
        0.968,
        0,
        0.00144,
        0.498,
        1.95,
        0.199,
        0.00448,
        0,
        0.405,
        0.00755,
    ),
)
_WEIGHT_GRADIENT = Kernel(
    "conv_stem_weight_gradient",
    2,
    (0.79, 0, 0.408, 0.917, 0, 0.0449, 0.239, 0, 0.0774, 0, 0, 0.565, 0.0166, 0.44, 0.604, 0.0256),
)

_MOST_CHANNELS = 4
_STRIP = 16
_PATCH_FILTERS, _PATCH_ROWS, _STEP_TAPS = 32, 4, 4
_OCTET = 8
_HALO_COLUMNS, _DEPTH, _TERMS, _TERM_BYTES = 32, 32, 24, 144
# A slab's weights may take this much, unless they are of only one patch's filters.
_SLAB_BYTES = 40 * 1024
# Further strides and dilations would overflow the kernels' offsets before they were clamped.
_MOST_STEP = 1024


def takes(g: Geometry) -> bool:
    steps = g.stride_h, g.stride_w, g.dilation_h, g.dilation_w
    return g.groups == 1 and g.channels <= _MOST_CHANNELS and max(steps) <= _MOST_STEP


def _halo(g: Geometry, rows: int, columns: int) -> tuple[int, int]:
    """Its pixels and its bytes."""
    height = span_of(rows, g.stride_h, g.kernel_h, g.dilation_h)
    width = span_of(columns, g.stride_w, g.kernel_w, g.dilation_w)
    pitch = width + (g.kernel_w - width) % 16
    return height * width, (height * pitch // 2 + 2) * 16


def _is_packed(setting: Setting) -> bool:
    return not setting.y_is_planar and setting.problem.geometry.filters % 8 == 0


def _forward(setting: Setting) -> Iterator[Choice]:
    g = setting.problem.geometry
    extent = g.batch, g.out_height, g.out_width
    steps, all_chunks = ceil_div(g.taps, _STEP_TAPS), ceil_div(g.filters, _PATCH_FILTERS)
    chunk_bytes = 1024 * steps + 4 * _PATCH_FILTERS
    quads_are_whole = (g.out_width if setting.y_is_planar else g.filters) % 4 == 0
    is_slow = finishes_slowly(setting.problem) or not quads_are_whole
    is_small = g.y_elements < 2**22
    for rows, columns, chunks in product(
        even_sides(g.out_height, (4, 8, 16) if is_small else (4, 8, 16, 32), _PATCH_ROWS),
        even_sides(g.out_width, (16, 32, 64) if is_small else (32, 64, 128), _STRIP),
        even_sides(all_chunks, (max(1, _SLAB_BYTES // chunk_bytes), *[1] * is_small)),
    ):
        pixels, halo_bytes = _halo(g, rows, columns)
        patches, each = rows // _PATCH_ROWS * columns // _STRIP * chunks, (steps + 2) * 16 / 1e3
        results = rows * columns * chunks * _PATCH_FILTERS / 1e3
        work = Work(
            chunks * chunk_bytes / 2e3,
            results,
            pixels * (1 + g.channels) / 1e3,
            patches * each,
            round_up(patches, WARPS) * each,
            results * (is_slow + (not quads_are_whole)),
        )
        shared_bytes = halo_bytes + chunks * chunk_bytes + 4 * _STEP_TAPS * steps
        slabs = ceil_div(all_chunks, chunks)
        yield from choice(setting, _FORWARD, extent, (1, rows, columns), slabs, shared_bytes, work)


def _input_gradient(setting: Setting) -> Iterator[Choice]:
    g = setting.problem.geometry
    columns = _HALO_COLUMNS - (g.kernel_w - 1) // g.stride_w
    if g.dilation_h * g.dilation_w > 1 or columns < 1:
        return
    height = ceil_div(g.pad_h + g.height, g.stride_h) - g.pad_h // g.stride_h
    width = ceil_div(g.pad_w + g.width, g.stride_w) - g.pad_w // g.stride_w
    filters, terms = round_up(g.filters, _DEPTH), round_up(g.kernel_w * g.channels, _TERMS)
    each = g.kernel_h / g.stride_h * terms * filters / 64e3
    for rows in {min(height, most) for most in (2, 4, 6, 8, 12, 16, 24)}:
        pixels = (rows + (g.kernel_h - 1) // g.stride_h) * _HALO_COLUMNS
        lines = rows * g.stride_h
        work = Work(
            g.kernel_h * terms * filters / 1e3,
            *moved(pixels * filters, _is_packed(setting)),
            lines * each,
            round_up(lines, WARPS) * each,
            lines * (terms / _TERMS + ceil_div(columns * g.stride_w, 32)) / 100,
        )
        shared_bytes = (pixels + g.kernel_h * terms) * pitch_of(filters)
        shared_bytes += WARPS * terms * _TERM_BYTES
        extent, tile = (g.batch, height, width), (1, rows, columns)
        yield from choice(setting, _INPUT_GRADIENT, extent, tile, 1, shared_bytes, work)


def _weight_gradient(setting: Setting) -> Iterator[Choice]:
    g = setting.problem.geometry
    extent = g.batch, g.out_height, g.out_width
    filters = 64 if g.filters > 32 else 32
    tap_slabs = ceil_div(g.taps, _OCTET * WARPS)
    octets = ceil_div(g.taps, _OCTET * tap_slabs)
    slabs, teams = ceil_div(g.filters, filters) * tap_slabs, WARPS // octets
    each = (g.channels * filters / 16 + 8) / 1e3
    for columns in even_sides(g.out_width, (16, 64, 128), _STRIP):
        limits = [max(1, pixels // columns) for pixels in (64, 128, 256, 384, 512, 768)]
        for rows in even_sides(g.out_height, limits):
            pixels, halo_bytes = _halo(g, rows, columns)
            strips = rows * columns // _STRIP
            packed, single = moved(rows * columns * filters, _is_packed(setting))
            work = Work(
                teams * octets * _OCTET * g.channels * filters / 1e3,
                packed,
                single + pixels * (1 + g.channels) / 1e3,
                strips * octets * each,
                ceil_div(strips, teams) * WARPS * each,
            )
            shared_bytes = halo_bytes + rows * columns * pitch_of(filters)
            tile = 1, rows, columns
            yield from choice(
                setting, _WEIGHT_GRADIENT, extent, tile, slabs, shared_bytes, work, teams
            )


CHOICES = {FORWARD: _forward, INPUT_GRADIENT: _input_gradient, WEIGHT_GRADIENT: _weight_gradient}
