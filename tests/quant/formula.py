"""Quantization spelled out block by block, apart from the package's own reference."""

import torch

RANGES = {"int8": (-128, 127), "int4": (-8, 7), "fp8": (-448, 448), "fp8_e5m2": (-57344, 57344)}
FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Each format, with each choice of `symmetric` that it has.
KINDS = [*((format, True) for format in RANGES), ("int8", False), ("int4", False)]


def block_sides(granularity, rows, columns):
    named = {"tensor": (rows, columns), "row": (1, columns)}
    return named.get(granularity, (1, granularity) if isinstance(granularity, int) else granularity)


def rounded(x, format, granularity="row", symmetric=True):
    """The values that `x` is quantized to, in fp32."""
    matrix = x.detach().float().cpu().reshape(-1, x.shape[-1]).clone()
    height, width = block_sides(granularity, *matrix.shape)
    for band in matrix.split(height):
        for block in band.split(width, 1):
            block.copy_(_rounded_block(block, format, symmetric))
    return matrix.view(x.shape).to(x.device)


def _rounded_block(block, format, symmetric):
    lowest, highest = RANGES[format]
    tiny = torch.finfo(torch.float32).tiny
    if symmetric:
        scale, zero = (block.abs().max() / highest).clamp_min(tiny), 0
    else:
        low, high = block.min().clamp_max(0), block.max().clamp_min(0)
        scale = ((high - low) / (highest - lowest)).clamp_min(tiny)
        zero = lowest - (low / scale).round()
    if format in FP8_DTYPES:
        return (block / scale).clamp(lowest, highest).to(FP8_DTYPES[format]).float() * scale
    return (((block / scale).round() + zero).clamp(lowest, highest) - zero) * scale


def straight_through(x, *request):
    return rounded(x, *request).to(x.dtype) + (x - x.detach())


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_parts(actual, expected):
    """Two quantized tensors hold the same bits."""
    assert (actual.shape, actual.block, actual.dtype) == (
        expected.shape,
        expected.block,
        expected.dtype,
    )
    for name in ("scale", "zero_point", "data"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            places = (ours.cpu().view(torch.uint8) != theirs.cpu().view(torch.uint8)).nonzero()
            assert not len(places), (
                f"{len(places)} bytes of {name} differ, from {places[0].tolist()}"
            )
