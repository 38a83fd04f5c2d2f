from tests.contract import FLOATS
from tests.conv.layers import case
from tests.gemm.cases import FP16

FUSED = {"activation": "silu", "residual": True}

CASES = [
    case("fused", (3, 24, 9, 11), 40, 3, padding=1, **FUSED, dtypes=FLOATS, full=True),
    case("strided", (2, 12, 37), 10, 4, stride=2, padding=3, groups=2, last=False, full=True),
    case("same", (2, 5, 9, 13), 7, (2, 5), padding="same", dilation=(3, 2), last=False),
    case("pointwise", (3, 24, 7, 8), 40, 1, **FUSED, dtypes=FP16),
    case("pointwise_planar", (3, 24, 7, 8), 16, 1, activation="relu", last=False),
    case("skips_pixels", (2, 16, 11, 14), 24, 2, stride=(3, 4), dilation=2, bias=False),
    case("causal_dense", (2, 16, 21), 24, 3, padding="causal", dilation=2, activation="gelu"),
    case("several_waves", (24, 72, 30, 29), 136, 3, stride=2, padding=1, large=True),
]
