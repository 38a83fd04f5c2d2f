"""INT8, FP8 and INT4: tensors, products, modules and files."""

from hpc_ops.quant.files.checkpoint import load_checkpoint
from hpc_ops.quant.files.container import CheckpointError
from hpc_ops.quant.files.foreign import from_awq, from_gptq
from hpc_ops.quant.files.native import load, save
from hpc_ops.quant.functions import dequantize, fake_quantize, quantize, quantize_with_transpose
from hpc_ops.quant.fused import add_rms_norm, rms_norm, swiglu
from hpc_ops.quant.layer import linear
from hpc_ops.quant.model import quantize_model
from hpc_ops.quant.module import Linear
from hpc_ops.quant.report import QuantizationReport
from hpc_ops.quant.tensor import QuantizedTensor
from hpc_ops.quant.training import Fp8Linear, fp8_linear

__all__ = [
    "CheckpointError",
    "Fp8Linear",
    "Linear",
    "QuantizationReport",
    "QuantizedTensor",
    "add_rms_norm",
    "dequantize",
    "fake_quantize",
    "fp8_linear",
    "from_awq",
    "from_gptq",
    "linear",
    "load",
    "load_checkpoint",
    "quantize",
    "quantize_model",
    "quantize_with_transpose",
    "rms_norm",
    "save",
    "swiglu",
]
