"""Thin products. The contract runs every plan of a case, so `few_rows` and `vector` among them."""

from tests.contract import FLOATS, HALVES
from tests.gemm.cases import FP16, bmm, in_majors, layer, linear, matmul

CASES = [
    linear("thin_fused", layer((5,), 200, 1160, residual=True, activation="gelu"), FLOATS),
    linear("thin_columns", layer((331,), 3, 777, residual=True, activation="silu"), FLOATS),
    bmm("thin_batch", in_majors("rr", 1, 70, 520, batch=(3,)), FP16),
    linear("thin_decode", layer((13,), 5000, 2056), HALVES, large=True),
    matmul("thin_weight_gradient", in_majors("cr", 72, 136, 40008), large=True),
]
