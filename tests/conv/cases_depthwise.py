from tests.contract import FLOATS, HALVES
from tests.conv.layers import case

FUSED = {"activation": "silu", "residual": True}


def depthwise(name, shape, kernel, multiplier=1, **options):
    channels = shape[1]
    return case(
        f"depthwise_{name}", shape, channels * multiplier, kernel, groups=channels, **options
    )


CASES = [
    depthwise("3x3", (3, 24, 9, 11), 3, padding=1, **FUSED, dtypes=FLOATS, full=True),
    depthwise("5x5_strided", (2, 10, 15, 18), 5, stride=2, padding=2, last=False),
    depthwise("7x7", (5, 40, 14, 14), 7, padding=3, dtypes=HALVES),
    depthwise("7x7_nchw", (5, 11, 7, 7), 7, padding=3, last=False, activation="gelu"),
    depthwise("31x13", (2, 8, 20, 37), (31, 13), padding="same"),
    depthwise("multiplied", (2, 5, 17, 13), (2, 3), 3, stride=(3, 2), dilation=(2, 4), padding=2),
    depthwise(
        "causal", (2, 12, 301), 4, padding="causal", last=False, activation="silu", full=True
    ),
    depthwise("causal_channels_last", (2, 12, 50), 3, padding="causal"),
]
