from tests.conv.layers import case
from tests.gemm.cases import FP16

CASES = [
    case("stem", (2, 3, 37, 45), 40, 7, stride=2, padding=3, activation="relu"),
    case("stem_planar", (2, 1, 19, 24), 12, 3, padding=1, last=False, residual=True, dtypes=FP16),
    case("patches", (2, 3, 28, 42), 24, 14, stride=14, last=False),
    case("narrow_groups", (3, 72, 13, 10), 72, 3, padding=1, groups=18, activation="silu"),
    case("narrow_groups_strided", (5, 32, 7, 8), 32, 3, stride=2, groups=2, dtypes=FP16),
]
