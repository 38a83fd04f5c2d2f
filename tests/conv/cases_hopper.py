from tests.contract import FLOATS
from tests.conv.layers import case

CASES = [
    case("wide", (2, 136, 10, 9), 104, 3, padding=1, dtypes=FLOATS),
    case("wide_strided", (2, 64, 11, 12), 72, 3, stride=2, last=False, activation="gelu"),
]
