from tests.contract import FLOATS
from tests.conv.layers import case

FUSED = {"activation": "silu", "residual": True}

CASES = [
    case("fused", (3, 24, 9, 11), 40, 3, padding=1, **FUSED, dtypes=FLOATS, full=True),
    case("strided", (2, 12, 37), 10, 4, stride=2, padding=3, groups=2, last=False, full=True),
]
