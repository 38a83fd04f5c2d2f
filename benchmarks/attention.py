"""Attention over whole sequences."""

import random
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map

import hpc_ops
from benchmarks.runner.case import PASSES, Args, Case, Function, randn
from hpc_ops.profiling.accuracy import assert_accurate, upcast

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Backward has five products to forward's two.
_WORK = {False: 1, True: 3.5}


def _through(backend: str, stock: Function) -> Function:
    def call(*inputs: Tensor) -> Any:
        with sdpa_kernel(_BACKENDS[backend]):
            return stock(*inputs)

    return call


def _check_last_group(stock: Function, backward: bool, results: list[Tensor], args: Args) -> None:
    """The whole matrix of scores in fp64 would not fit the card."""
    group = args[0].shape[1] // args[1].shape[1]

    def part(tensor: Tensor) -> Tensor:
        return tensor[-1:, -group if tensor.shape[1] == args[0].shape[1] else -1 :].detach()

    def answers(tensors: list[Tensor]) -> list[Tensor]:
        heads = [tensor.requires_grad_(backward) for tensor in tensors[:3]]
        out = stock(*heads)
        return [out, *(torch.autograd.grad(out, heads, tensors[3]) if backward else ())]

    tensors = [part(tensor) for tensor in (*args[:3], *(args[3] if backward else ()))]
    exact = answers(tree_map(upcast, tensors))
    assert_accurate([part(result) for result in results], answers(tensors), exact)


def _case(
    name: str,
    sizes: tuple[int, int, int, int, int],
    ours: Function,
    stock: Function,
    visible: float,
    backward: bool = False,
    dtype: str = "bf16",
    **fields: Any,
) -> Case:
    batch, heads, kv_heads, length, depth = sizes
    shapes = [(batch, count, length, depth) for count in (heads, kv_heads, kv_heads)]
    title = f"{PASSES[backward]} {dtype} B{batch} H{heads}/{kv_heads} S{length} D{depth} {name}"
    return Case(
        f"attention {title}".strip(),
        randn(dtype, *shapes, grad=backward),
        ours,
        stock,
        backward=backward,
        flops=_WORK[backward] * 4 * batch * heads * length**2 * visible * depth,
        peak_scale=1 / 6 if dtype == "fp32" else 1,
        check=partial(_check_last_group, stock, backward),
        **fields,
    )


def sdpa(
    sizes: tuple[int, int, int, int, int],
    causal: bool = False,
    target: float | None = None,
    backward: bool = False,
    dtype: str = "bf16",
) -> Case:
    """`sizes` is (batch, heads, key heads, length, head size)."""
    options = {"is_causal": causal, "enable_gqa": sizes[1] != sizes[2]}
    ours, stock = (
        partial(library.scaled_dot_product_attention, **options) for library in (hpc_ops, F)
    )
    peers = {
        name: _through(name, stock) for name in (() if dtype == "fp32" else ("cudnn", "flash"))
    }
    name, visible = ("causal", 0.5) if causal else ("", 1)
    return _case(name, sizes, ours, stock, visible, backward, dtype, peers=peers, target=target)


@cache
def _window_mask(length: int, width: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - width)


@cache
def _flex(length: int, width: int, device: torch.device) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key <= row) & (row - key < width)

    blocks = create_block_mask(sees, None, None, length, length, device)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)


def window(
    sizes: tuple[int, int, int, int, int],
    width: int,
    target: float | None = None,
    backward: bool = False,
) -> Case:
    length = sizes[3]

    def stock(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, _window_mask(length, width, q.device))

    ours = partial(hpc_ops.flash_attention, window=(width - 1, 0))
    peers = {"flex": lambda q, k, v: _flex(length, width, q.device)(q, k, v)}
    visible = width / length * (1 - width / length / 2)
    return _case(
        f"window {width}", sizes, ours, stock, visible, backward, peers=peers, target=target
    )


def masked(sizes: tuple[int, int, int, int, int], width: int, backward: bool = False) -> Case:
    """A band given as an explicit boolean mask. With the whole length, it is the causal one."""
    length = sizes[3]

    def through(library: Any) -> Function:
        return lambda q, k, v: library.scaled_dot_product_attention(
            q, k, v, _window_mask(length, width, q.device)
        )

    visible = width / length * (1 - width / length / 2)
    return _case(f"mask of {width}", sizes, through(hpc_ops), through(F), visible, backward)


def biased(sizes: tuple[int, int, int, int, int], backward: bool = False) -> Case:
    """An additive mask with a value for each query and key, and no gradient."""

    @cache
    def bias(device: torch.device, dtype: torch.dtype) -> Tensor:
        position = torch.arange(sizes[3], device=device)
        return (position[:, None] - position).sin().bfloat16().to(dtype)

    def through(library: Any) -> Function:
        return lambda q, k, v: library.scaled_dot_product_attention(
            q, k, v, bias(q.device, q.dtype)
        )

    return _case("bias", sizes, through(hpc_ops), through(F), 1, backward)


def packed(name: str, lengths: list[int], backward: bool = False) -> Case:
    """Causal sequences, with 32 heads over 8 of size 128."""
    starts = [0, *accumulate(lengths)]
    offsets = cache(lambda device: torch.tensor(starts, dtype=torch.int32, device=device))

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        ends, longest = offsets(q.device), max(lengths)
        return hpc_ops.flash_attention_varlen(q, k, v, ends, ends, longest, longest, causal=True)

    def stock(*heads: Tensor) -> Tensor:
        split = zip(
            *(tensor.transpose(0, 1)[None].split(lengths, 2) for tensor in heads), strict=True
        )
        attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        parts = [attend(*one) for one in split]
        return torch.cat(parts, 2)[0].transpose(0, 1)

    return Case(
        f"attention {PASSES[backward]} bf16 packed {name} T{starts[-1]} H32/8 D128 causal",
        randn("bf16", *((starts[-1], count, 128) for count in (32, 8, 8)), grad=backward),
        ours,
        stock,
        backward=backward,
        flops=_WORK[backward] * 2 * 32 * 128 * sum(length**2 for length in lengths),
    )


def _uneven(tokens: int, count: int) -> list[int]:
    cuts = sorted(random.Random(0).sample(range(1, tokens), count - 1))
    return [end - start for start, end in pairwise([0, *cuts, tokens])]


# With the targets of forward, and of forward and backward.
_ROWS = [
    ((4, 32, 8, 4096, 128), True, 1.1, 1.1),
    ((4, 32, 8, 4096, 128), False, 1.05, 1.1),
    ((1, 32, 8, 16384, 128), True, 1.08, 1.08),
    ((16, 32, 8, 1024, 128), True, 1.15, 1.35),
    ((16, 12, 12, 1024, 64), True, 1.2, 1.3),
    ((256, 12, 12, 197, 64), False, 1.35, 2),
    ((4, 8, 8, 4096, 256), True, 1.1, 1.1),
    ((4096, 4, 4, 49, 32), False, 2.5, 3),
]

CASES = [
    *(sdpa(sizes, causal, target) for sizes, causal, target, _ in _ROWS),
    window((1, 32, 32, 16384, 128), 1024, 1.7),
    sdpa((4, 16, 16, 2048, 64), target=2.2, dtype="fp32"),
    *(sdpa(sizes, causal, target, backward=True) for sizes, causal, _, target in _ROWS),
]

UNTUNED = [
    case
    for backward in PASSES
    for case in (
        sdpa((1, 32, 8, 512, 128), True, backward=backward),
        sdpa((2, 28, 4, 3000, 128), True, backward=backward, dtype="fp16"),
        sdpa((1, 16, 1, 4096, 128), True, backward=backward),
        *(sdpa((4, 16, 16, 2048, depth), backward=backward) for depth in (32, 64, 80, 96)),
        sdpa((32, 12, 12, 512, 64), backward=backward),
        sdpa((2, 8, 8, 1500, 128), True, backward=backward, dtype="fp32"),
        *(masked((2, 16, 16, 4096, 128), width, backward) for width in (4096, 512)),
        *(biased((4, 16, 16, 2048, depth), backward) for depth in (64, 128)),
        packed("even", [2048] * 8, backward),
        packed("uneven", _uneven(16384, 12), backward),
    )
]
