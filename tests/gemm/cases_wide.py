"""fp32 products that are large enough for several tiles, in each way of reaching the factors."""

import torch

from tests.gemm.cases import in_majors, layer, linear, matmul

FP32 = (torch.float32,)

CASES = [
    linear("fp32_fused", layer((300,), 200, 136, residual=True, activation="gelu"), FP32),
    linear("fp32_odd", layer((131,), 259, 333, residual=True, activation="silu"), FP32),
    matmul("fp32_batched", in_majors("cr", 136, 72, 40, batch=(5,)), FP32),
    matmul("fp32_waves", in_majors("cc", 2312, 2056, 264), FP32, large=True),
]
