"""Backward of the epilogue, in one pass: through the activation, and summed for the bias."""

import math

import torch
from torch import Tensor

from hpc_ops.conv.formats import NCHW, NHWC, dense_strides, formats_of, suggests_channels_last
from hpc_ops.elementwise.copying import copy
from hpc_ops.gemm.epilogue_gradient import epilogue_gradient as row_gradient
from hpc_ops.runtime import cards
from hpc_ops.runtime.activations import ACTIVATIONS, activation_named
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape
from hpc_ops.runtime.layout import DTYPE_CODES, PACK_BYTES, ceil_div
from hpc_ops.runtime.library import launch
from hpc_ops.runtime.op import Op
from hpc_ops.runtime.routing import FLOAT_DTYPES

Outputs = tuple[Tensor | None, Tensor | None]

_NAME = "conv2d_epilogue_backward"
# Of csrc/conv/plane_gradient.cu.
_BLOCKS_PER_MULTIPROCESSOR, _LEAST_PACKS = 8, 2048


def bias_gradient_time(byte_count: int) -> float:
    return 1.5 + min(1.5, byte_count / 200_000) + byte_count / 3_000_000


def bias_gradient(device: int, sums: Tensor, grad: Tensor) -> None:
    _kernel((None, sums), grad, None, None, True)


def _outputs(grad: Tensor, saved: Tensor | None, activation: str | None, sums: bool) -> Outputs:
    activation_named(_NAME, activation)
    if grad.dim() != 4:
        raise bad_argument(_NAME, "grad", "have 4 dimensions", list(grad.shape))
    if (saved is None) != (activation is None):
        raise bad_argument(_NAME, "saved", "come with an activation", "one without the other")
    through = None
    if saved is not None:
        check_dtype(_NAME, "saved", saved, grad.dtype)
        check_shape(_NAME, "saved", saved, grad.shape)
        format = NHWC if suggests_channels_last(saved.shape, saved.stride()) else NCHW
        through = grad.new_empty_strided(grad.shape, dense_strides(grad.shape, format))
    return through, grad.new_empty(grad.shape[1]) if sums else None


def _kernel(
    outputs: Outputs, grad: Tensor, saved: Tensor | None, activation: str | None, _: bool
) -> None:
    check_dtype(_NAME, "grad", grad, *FLOAT_DTYPES)
    through, sums = outputs
    if grad.numel() == 0:
        if sums is not None:
            sums.zero_()
        return
    formats = formats_of(grad if through is None else through)
    if formats & NHWC:
        images = (
            through,
            _in_format(grad, NHWC),
            saved if saved is None else _in_format(saved, NHWC),
        )
        out, *inputs = (t if t is None else t.permute(0, 2, 3, 1) for t in images)
        row_gradient.kernel((out, sums), *inputs, activation, sums is not None)
        return
    device, (batch, channels, height, width) = grad.get_device(), grad.shape
    plane = height * width
    pack = math.gcd(plane, PACK_BYTES // grad.itemsize)
    run = batch * plane // pack
    blocks = cards.card(device).multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
    parts = min(ceil_div(blocks, channels), ceil_div(run, _LEAST_PACKS))
    partials = None
    if sums is not None and parts > 1:
        partials = grad.new_empty(parts * channels, dtype=torch.float32)
    inputs = [_in_format(grad, NCHW), saved if saved is None else _in_format(saved, NCHW)]
    kinds = DTYPE_CODES[grad.dtype], ACTIVATIONS[activation].code
    sizes = batch, channels, plane, pack, parts
    launch("conv_plane_gradient", device, *inputs, *outputs, partials, *sizes, *kinds)


def _in_format(image: Tensor, format: int) -> Tensor:
    if formats_of(image) & format:
        return image
    dense = image.new_empty_strided(image.shape, dense_strides(image.shape, format))
    copy(dense, image)
    return dense


def _reference(grad: Tensor, saved: Tensor | None, activation: str | None, sums: bool) -> Outputs:
    if saved is not None:
        grad = ACTIVATIONS[activation].stock_gradient(grad, saved)
    return None if saved is None else grad, grad.sum((0, 2, 3)) if sums else None


epilogue_gradient = Op(
    f"{_NAME}(Tensor grad, Tensor? saved, str? activation, bool sums) -> (Tensor?, Tensor?)",
    outputs=_outputs,
    kernel=_kernel,
    reference=_reference,
)
