"""The convolutions of four image networks at 224 x 224, and how often each occurs."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple


class Layer(NamedTuple):
    channels: int
    filters: int
    # Of the square input.
    side: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    biased: bool = False

    @property
    def padding(self) -> int:
        """Patches, whose kernels are even, have none."""
        return self.kernel // 2 if self.kernel % 2 else 0

    @property
    def out_side(self) -> int:
        return (self.side + 2 * self.padding - self.kernel) // self.stride + 1

    def __str__(self) -> str:
        channels, filters, side, kernel, stride, groups, biased = self
        name = f"C{channels} K{filters} {side}x{side} {kernel}x{kernel} s{stride} g{groups}"
        return name + " bias" * biased


def _resnet_50() -> Iterator[Layer]:
    yield Layer(3, 64, 224, 7, 2)
    channels, side = 64, 56
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        yield Layer(channels, 4 * width, side, 1, stride)
        for step in (stride, *[1] * (blocks - 1)):
            yield Layer(channels, width, side)
            yield Layer(width, width, side, 3, step)
            channels, side = 4 * width, side // step
            yield Layer(width, channels, side)


def _convnext_tiny() -> Iterator[Layer]:
    """Its pointwise layers are `Linear`."""
    channels, side = 3, 224
    for width, blocks, patch in ((96, 3, 4), (192, 3, 2), (384, 9, 2), (768, 3, 2)):
        yield Layer(channels, width, side, patch, patch, biased=True)
        channels, side = width, side // patch
        yield from [Layer(width, width, side, 7, groups=width, biased=True)] * blocks


def _inverted_residuals(
    kernels: tuple[int, ...], *stages: tuple[int, int], gated: bool
) -> Iterator[Layer]:
    """A stage is its width and its count of blocks."""
    yield Layer(3, 32, 224, 3, 2)
    channels, side = 32, 112
    for (width, blocks), kernel, stride in zip(stages, kernels, (1, 2, 2, 2, 1, 2, 1), strict=True):
        for step in (stride, *[1] * (blocks - 1)):
            expanded = channels if width == stages[0][0] else 6 * channels
            if expanded != channels:
                yield Layer(channels, expanded, side)
            yield Layer(expanded, expanded, side, kernel, step, expanded)
            if gated:
                yield Layer(expanded, channels // 4, 1, biased=True)
                yield Layer(channels // 4, expanded, 1, biased=True)
            channels, side = width, side // step
            yield Layer(expanded, width, side)
    yield Layer(channels, 1280, side)


_MOBILENET = (16, 1), (24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1)
_EFFICIENTNET = (16, 1), (24, 2), (40, 2), (80, 3), (112, 3), (192, 4), (320, 1)

NETWORKS = {
    "ResNet-50": Counter(_resnet_50()),
    "ConvNeXt-T": Counter(_convnext_tiny()),
    "MobileNetV2": Counter(_inverted_residuals((3,) * 7, *_MOBILENET, gated=False)),
    "EfficientNet-B0": Counter(
        _inverted_residuals((3, 3, 5, 3, 5, 5, 3), *_EFFICIENTNET, gated=True)
    ),
}
LAYERS = list(dict.fromkeys(layer for network in NETWORKS.values() for layer in network))
