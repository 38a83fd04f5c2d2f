"""Reads a list of GPU architectures in the syntax of TORCH_CUDA_ARCH_LIST."""

import re
from dataclasses import dataclass

from build_support import BuildError

DEFAULT = "8.0;9.0a+PTX"
OLDEST = 80

_NAMES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0;5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_ENTRY = re.compile(r"(?P<major>\d+)\.(?P<minor>\d)[af]?(?P<ptx>\+PTX)?")


@dataclass(frozen=True, order=True)
class Target:
    """Machine code, or PTX, for one compute capability (90 for 9.0)."""

    capability: int
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.capability / 10:.1f}{'+PTX' if self.ptx else ''}"

    @property
    def code(self) -> str:
        """nvcc's name for it."""
        return f"{'compute' if self.ptx else 'sm'}_{self.capability}"


HOPPER = Target(90)


def parse_targets(text: str) -> list[Target]:
    """The sorted targets of a list.

    A suffix such as the `a` of 9.0a is dropped: portable kernels use no instruction that needs
    it, and the sm90/ folders get it either way.
    """
    targets = set()
    for word in text.replace(";", " ").split():
        for entry in _NAMES.get(word, word).split(";"):
            match = _ENTRY.fullmatch(entry)
            if match is None:
                raise BuildError(
                    "TORCH_CUDA_ARCH_LIST: expected entries like 8.0, 9.0a, 9.0+PTX or Hopper, "
                    f"separated by semicolons or spaces, got {word!r}"
                )
            capability = int(match["major"] + match["minor"])
            targets |= {Target(capability), Target(capability, ptx=bool(match["ptx"]))}
    return sorted(targets)
