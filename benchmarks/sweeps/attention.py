"""Times attention by its default route against eager torch, on seeded random calls."""

import argparse
import math
import random
import sys
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hpc_ops
from benchmarks.runner.case import DTYPES, PASSES, Function
from hpc_ops.profiling import compare
from hpc_ops.profiling.accuracy import assert_accurate, upcast
from hpc_ops.profiling.rotation import bytes_in

_LONGEST = 8192
_DEPTHS = (16, 32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 160, 192, 256)
_MASKS = ("", "", "causal", "causal", "padding", "boolean", "bias")
# Stock torch stores the scores of some calls.
_MOST_SCORES = 2**28
_MOST_VALUES = 2**25
_SLOWEST_ALLOWED = 0.95
_MOST_COPIES = 16
_ROTATED_BYTES = 100e6


class Call(NamedTuple):
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    depth: int
    mask: str
    dropout: bool
    backward: bool

    def __str__(self) -> str:
        sizes = f"B{self.batch} H{self.heads}/{self.kv_heads} S{self.queries}x{self.keys}"
        options = f"D{self.depth} {self.mask} {'dropout' * self.dropout}"
        return " ".join(f"{PASSES[self.backward]} {self.dtype} {sizes} {options}".split())


def calls(seed: int, count: int) -> Iterator[Call]:
    """Sizes are log-uniform. Every other call has as many queries as keys."""
    draw = random.Random(seed)

    def size(most: int) -> int:
        return round(math.exp(draw.uniform(0, math.log(most))))

    while count:
        batch, kv_heads, group = size(64), size(32), draw.choice((1, 1, 1, 1, 2, 4, 8))
        queries, depth = size(_LONGEST), draw.choice(_DEPTHS)
        keys = size(_LONGEST) if count % 2 else queries
        heads = kv_heads * group
        rows = batch * heads * max(queries, keys)
        if rows * min(queries, keys) <= _MOST_SCORES and rows * depth <= _MOST_VALUES:
            options = draw.choice(_MASKS), draw.random() < 0.2, draw.random() < 0.5
            sizes = batch, heads, kv_heads, queries, keys, depth
            yield Call(draw.choice(list(DTYPES)), *sizes, *options)
            count -= 1


def inputs(call: Call, device: str) -> list[Any]:
    """q, k, v, the mask and the output's gradient. Every query sees the first key."""
    randn = partial(torch.randn, dtype=DTYPES[call.dtype], device=device)
    q, grad = (randn(call.batch, call.heads, call.queries, call.depth) for _ in range(2))
    k, v = (randn(call.batch, call.kv_heads, call.keys, call.depth) for _ in range(2))
    mask = None
    if call.mask == "padding":
        lengths = torch.randint(call.keys // 2, call.keys, (call.batch, 1, 1, 1), device=device)
        mask = torch.arange(call.keys, device=device) <= lengths
    elif call.mask == "boolean":
        mask = randn(1, 1, call.queries, call.keys) < 1
        mask[..., 0] = True
    elif call.mask == "bias":
        mask = randn(1, call.heads, call.queries, call.keys)
    return [*(tensor.requires_grad_(call.backward) for tensor in (q, k, v)), mask, grad]


def rival(call: Call, attend: Function) -> Function:
    options = {"is_causal": call.mask == "causal", "enable_gqa": call.heads != call.kv_heads}

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grad: Tensor) -> Any:
        out = attend(q, k, v, mask, 0.1 * call.dropout, **options)
        return torch.autograd.grad(out, (q, k, v), grad) if call.backward else out

    return run


def check(call: Call, args: list[Any]) -> None:
    """The output of the last batch element, without dropout."""
    plain = call._replace(dropout=False, backward=False)
    ours, stock = (rival(plain, each.scaled_dot_product_attention) for each in (hpc_ops, F))
    with torch.no_grad():
        last = [arg if arg is None else arg[-1:] for arg in args]
        assert_accurate(ours(*args)[-1:], stock(*args)[-1:], stock(*map(upcast, last)), str(call))


def run(call: Call, device: str) -> float:
    """Returns eager torch's time over ours."""
    args = inputs(call, device)
    check(call, args)
    copies = min(_MOST_COPIES, 1 + math.ceil(_ROTATED_BYTES / bytes_in(args)))
    rivals = {
        each.__name__: rival(call, each.scaled_dot_product_attention) for each in (hpc_ops, F)
    }
    times = compare(rivals, *args, samples=3, sample_ms=1, copies=copies)
    ours, eager = (times[name].time_us for name in rivals)
    print(f"{call}: {ours:.1f} us, {eager / ours:.2f}x", file=sys.stderr)
    return eager / ours


def summary(ratios: dict[Call, float]) -> str:
    lines = [
        f"| Calls | Count | Geometric mean | Under {_SLOWEST_ALLOWED}x | Worst |",
        "|---|--:|--:|--:|---|",
    ]
    groups: dict[str, dict[Call, float]] = {}
    for call, ratio in ratios.items():
        name = f"{'fp32' if call.dtype == 'fp32' else '16-bit'} {PASSES[call.backward]}"
        groups.setdefault(name, {})[call] = ratio
    for name, group in sorted(groups.items()):
        worst = min(group, key=group.__getitem__)
        cells = (
            name,
            len(group),
            f"{geometric_mean(group.values()):.2f}x",
            sum(ratio < _SLOWEST_ALLOWED for ratio in group.values()),
            f"{group[worst]:.2f}x at {worst}",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweeps.attention", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=120)
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("expected a GPU, got none")
    print(summary({call: run(call, "cuda") for call in calls(args.seed, args.count)}))
    print(f"\n{torch.cuda.get_device_name()}; torch {torch.__version__}.")


if __name__ == "__main__":
    main()
