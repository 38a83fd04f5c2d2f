"""What planners may know about a GPU."""

from functools import cache
from typing import NamedTuple

import torch

from hpc_ops.runtime import library

HOPPER = (9, 0)
CLUSTER_SIZES = (1, 2, 4, 8)
# What a block may use on every supported card: sm_86 and sm_89 have the least.
PORTABLE_SHARED_BYTES = 99 * 1024


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    # For each of CLUSTER_SIZES that the card has, the clusters that run at once when a block
    # fills a multiprocessor. A cluster cannot span GPCs, so this is not a plain division.
    resident_clusters: tuple[int, ...]

    @property
    def is_hopper(self) -> bool:
        """Whether the sm_90a kernels run here: they are not forward compatible."""
        return self.capability == HOPPER

    @property
    def cluster_sizes(self) -> tuple[int, ...]:
        return CLUSTER_SIZES[: len(self.resident_clusters)]

    def clusters(self, size: int) -> int:
        return self.resident_clusters[CLUSTER_SIZES.index(size)]

    def portable(self) -> "Card":
        """This card, held to what every supported card can do."""
        return Card((8, 0), self.multiprocessors, PORTABLE_SHARED_BYTES, (self.multiprocessors,))


@cache
def card(device: int) -> Card:
    properties = torch.cuda.get_device_properties(device)
    capability = (properties.major, properties.minor)
    resident = [properties.multi_processor_count]
    if capability == HOPPER:
        resident += [library.launch("resident_clusters", device, n) for n in CLUSTER_SIZES[1:]]
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(capability, resident[0], shared_bytes, tuple(resident))


@cache
def name(device: int) -> str:
    """Tells apart the cards that would be tuned differently, slices of one card too."""
    return f"{torch.cuda.get_device_name(device)}, {card(device).multiprocessors} multiprocessors"


@cache
def _capability(device: int) -> tuple[int, int]:
    if torch.version.hip is not None:  # AMD cards answer too, with numbers of their own.
        return (0, 0)
    # Fake CUDA tensors exist on machines that have no card to ask.
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else HOPPER


def has_kernels(device: int) -> bool:
    """Whether the card is an NVIDIA one from Ampere on."""
    return _capability(device) >= (8, 0)


def is_hopper(device: int) -> bool:
    return _capability(device) == HOPPER


# What torch.compiler.assume_constant_result sets; calling it would import all of Dynamo.
has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
is_hopper._dynamo_marked_constant = True  # type: ignore[attr-defined]
