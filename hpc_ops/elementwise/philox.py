"""Keys for the random kernels, drawn from torch's generators, and their streams in stock torch."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from hpc_ops.elementwise.orders import dense_strides
from hpc_ops.runtime import routing
from hpc_ops.runtime.errors import bad_argument, check_dtype, check_shape

# Fills `PhiloxKey` in csrc/core/philox_key.h: two drawn numbers, or else the seed and offset of
# the generator that would have drawn them.
Key = tuple[Tensor | None, int, int]
KEY_SCHEMA = "Tensor? key, int seed, int offset"

_KEY_RANGE = 1 << 62
_WORD = 0xFFFFFFFF
_generators_lock = threading.Lock()


def draw_key(op: str, x: Tensor, generator: torch.Generator | None = None) -> Key:
    """Advances the generator, by default that of the tensor's device."""
    if generator is not None and generator.device.type != x.device.type:
        raise bad_argument(op, "generator", f"be a {x.device.type} one", generator.device)
    if routing.is_traced() or not x.is_cuda or _may_be_captured(x.get_device()):
        # A compiler or a graph would take numbers from the host for constants.
        if generator is None:
            return torch.randint(_KEY_RANGE, (2,), device=x.device), 0, 0
        return torch.randint(_KEY_RANGE, (2,), device=x.device, generator=generator), 0, 0
    # The same draw without its launch: the host works out what it would have given.
    if generator is None:
        generator = torch.cuda.default_generators[x.get_device()]
    with _generators_lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + 4)
    return None, _signed(seed), _signed(offset)


def _may_be_captured(device: int) -> bool:
    # Torch answers for the current device alone.
    return device != torch._C._cuda_getDevice() or torch.cuda.is_current_stream_capturing()


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def check_key(op: str, key: Tensor | None) -> None:
    if key is not None:
        check_dtype(op, "key", key, torch.int64)
        check_shape(op, "key", key, (2,))
        if not key.is_contiguous():
            raise bad_argument(op, "key", "be contiguous", f"stride {key.stride(0)}")


def philox(seed: Tensor | int, call: Tensor | int, index: Tensor, rounds: int = 10) -> Tensor:
    """The four words of each Philox4x32 block with the counter (call, index), in int64."""
    a, b, c, d = call & _WORD, call >> 32 & _WORD, index & _WORD, index >> 32 & _WORD
    a = a + torch.zeros_like(index)
    for turn in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = (second >> 32 ^ b ^ (seed & _WORD) + turn * 0x9E3779B9) & _WORD
        c = (first >> 32 ^ d ^ (seed >> 32) + turn * 0xBB67AE85) & _WORD
        b, d = second & _WORD, first & _WORD
    return torch.stack([a, b, c, d], -1)  # type: ignore[list-item]


def random_blocks(key: Key, count: int, device: torch.device, rounds: int = 10) -> Tensor:
    """The first `count` blocks of the key's stream, as [count, 4]."""
    drawn, seed, offset = key
    if drawn is None:
        words = philox(seed, offset // 4, torch.arange(2, device=device))
        drawn = (words[:, 0] << 32 | words[:, 1]) & _KEY_RANGE - 1
    return philox(drawn[0], drawn[1], torch.arange(count, device=device), rounds)


def random_words(x: Tensor, order: Sequence[int], key: Key) -> Tensor:
    """The word that a kernel gives each element of `x`, when it visits them in `order`."""
    blocks = random_blocks(key, (x.numel() + 3) // 4, x.device)
    return blocks.as_strided(x.shape, dense_strides(x.shape, order))
