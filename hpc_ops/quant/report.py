"""What `quantize_model` did to each layer, and how that is printed."""

from dataclasses import dataclass
from typing import NamedTuple


class LayerReport(NamedTuple):
    # As in `named_modules()`: the model itself is "".
    name: str
    shape: tuple[int, ...]
    dense_bytes: int
    # With the scales and the zero points.
    quantized_bytes: int
    # The norm of the change to the weight, over the weight's norm; NaN on the meta device.
    error: float


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    scheme: str
    layers: tuple[LayerReport, ...]
    # The linear layers that were left as they were, and why.
    skipped: dict[str, str]

    @property
    def dense_bytes(self) -> int:
        return sum(layer.dense_bytes for layer in self.layers)

    @property
    def quantized_bytes(self) -> int:
        return sum(layer.quantized_bytes for layer in self.layers)

    def __repr__(self) -> str:
        return f"<QuantizationReport: {len(self.layers)} quantized, {len(self.skipped)} skipped>"

    def __str__(self) -> str:
        count = f"{len(self.layers)} of {len(self.layers) + len(self.skipped)} linear layers"
        sizes = f"{_size(self.dense_bytes)} -> {_size(self.quantized_bytes)}"
        lines = [f"hpc_ops.quant: {self.scheme} on {count}, {sizes}"]
        width = max((len(_shown(layer.name)) for layer in self.layers), default=0)
        for name, shape, before, after, error in self.layers:
            lines.append(
                f"  {_shown(name):{width}} {' x '.join(map(str, shape)):>15} "
                f"{_size(before):>9} -> {_size(after):>9}  error {error:.2%}"
            )
        lines += [f"  {_shown(name)} is left: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


def _shown(name: str) -> str:
    return name or "(the model)"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"
