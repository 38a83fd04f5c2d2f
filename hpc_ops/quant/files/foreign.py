"""4-bit tensors as GPTQ and AWQ pack them: eight to an int32, and with the inputs first."""

import torch
from torch import Tensor

from hpc_ops.quant.formats import INT4, PER_ROW, check_block, padding_of
from hpc_ops.quant.module import Linear
from hpc_ops.quant.packing import pack_int4, to_nibbles
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.layout import ceil_div

_PER_WORD = 8
# The nibble in which AWQ keeps each of eight neighbouring outputs.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# What each convention has taken off a word of zero points, and off each of them.
_ZERO_OFFSETS = {"gptq": (0, 1), "gptq_v2": (0, 0), "gptqmodel": (0x11111111, 0)}


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
    group_size: int | None = None,
) -> Linear:
    """A layer from a 4-bit GPTQ layer's tensors, with or without act-order.

    `checkpoint_format` is the checkpoint's own setting: "gptq" stores each zero point less one,
    and "gptq_v2" as it is. "gptqmodel" is "gptq" as that tool writes it, where a zero point of 0
    borrows from the next. `group_size` is needed only if the last group is short, without `g_idx`.
    """
    op = "quant.from_gptq"
    check_choice(op, "checkpoint_format", checkpoint_format, tuple(_ZERO_OFFSETS))
    _check_packed(op, qweight, qzeros, scales)
    check_shape(op, "qweight", qweight, (qweight.shape[0], scales.shape[1]))
    codes = _nibbles(qweight.mT)
    off_word, off_each = _ZERO_OFFSETS[checkpoint_format]
    zero_points = (_nibbles(qzeros + off_word) + off_each) & INT4.highest
    order = None
    if g_idx is not None:
        check_dtype(op, "g_idx", g_idx, torch.int32, torch.int64)
        check_shape(op, "g_idx", g_idx, codes.shape[1:])
        groups, order = g_idx.sort(stable=True)
        places = torch.arange(len(order), device=order.device)
        group_size = max(int((groups == 0).sum()), 1)
        if not torch.equal(groups.long(), places // group_size):
            raise bad_argument(op, "g_idx", "make groups of one size, from 0 on", "other groups")
        codes, order = (codes, None) if torch.equal(order, places) else (codes[:, order], order)
    weight = _weight(op, codes, scales, zero_points, group_size)
    return Linear.from_quantized(weight, bias, input_order=order)


def from_awq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
) -> Linear:
    """A layer from a 4-bit AWQ layer's tensors, in the usual ("gemm") packing."""
    op = "quant.from_awq"
    _check_packed(op, qweight, qzeros, scales)
    check_shape(op, "qweight", qweight, (qweight.shape[0], qzeros.shape[1]))
    codes, zero_points = (
        _nibbles(words).unflatten(1, (-1, _PER_WORD))[..., _AWQ_PLACES].flatten(1)
        for words in (qweight, qzeros)
    )
    return Linear.from_quantized(_weight(op, codes.mT, scales, zero_points, group_size), bias)


def _check_packed(op: str, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> None:
    for name, tensor in (("qweight", qweight), ("qzeros", qzeros), ("scales", scales)):
        if tensor.dim() != 2 or not tensor.numel():
            raise bad_argument(op, name, "be a matrix that is not empty", list(tensor.shape))
    check_dtype(op, "qweight", qweight, torch.int32)
    check_dtype(op, "qzeros", qzeros, torch.int32)
    check_dtype(op, "scales", scales, torch.float16, torch.bfloat16, torch.float32)
    if (qzeros.shape[0], qzeros.shape[1] * _PER_WORD) != scales.shape:
        expected = f"hold 4 bits for each of {list(scales.shape)} scales, eight to a word"
        raise bad_argument(op, "qzeros", expected, f"shape {list(qzeros.shape)}")


def _nibbles(words: Tensor) -> Tensor:
    """Each word's eight, from the lowest."""
    return to_nibbles(words.reshape(-1).contiguous().view(torch.uint8)).view(len(words), -1)


def _weight(
    op: str, codes: Tensor, scales: Tensor, zero_points: Tensor, group_size: int | None
) -> QuantizedTensor:
    """`codes` has a row for each output, and the others a row for each group."""
    columns, groups = codes.shape[1], len(scales)
    if group_size is None and columns % groups:
        expected = f"be given, since {groups} groups do not divide {columns} inputs"
        raise bad_argument(op, "group_size", expected, None, ValueError)
    size = group_size if group_size is not None and group_size > 0 else columns // groups
    if ceil_div(columns, size) != groups:
        expected = f"have a row for each group of {size} among {columns} inputs"
        raise bad_argument(op, "scales", expected, f"shape {list(scales.shape)}")
    block = PER_ROW if groups == 1 else (1, size)
    check_block(op, "group_size", block)
    is_symmetric = bool((zero_points == INT4.middle).all())
    return QuantizedTensor(
        pack_int4(codes).contiguous(),
        scales.mT.float().contiguous(),
        None if is_symmetric else zero_points.mT.to(torch.int8).contiguous(),
        block,
        scales.dtype,
        padding_of(INT4.dtype, columns),
    )
