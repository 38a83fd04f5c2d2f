"""INT8, FP8 and INT4: tensors, products, modules and files."""

from hpc_ops.quant.functions import dequantize, fake_quantize, quantize, quantize_with_transpose
from hpc_ops.quant.layer import linear
from hpc_ops.quant.tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "dequantize",
    "fake_quantize",
    "linear",
    "quantize",
    "quantize_with_transpose",
]
