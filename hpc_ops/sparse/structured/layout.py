"""The compressed layout of csrc/sparse/structured/layout.h, and its formulas in stock torch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.quant.formats import SIZE_LIMIT
from hpc_ops.runtime.errors import bad_argument, check_choice, check_dtype, check_shape
from hpc_ops.runtime.layout import ceil_div
from hpc_ops.runtime.routing import FLOAT_DTYPES

# The elements of which half are kept.
GROUPS = {"2:4": 4, "1:2": 2}
DTYPES = (*FLOAT_DTYPES, torch.int8)
SLAB_ROWS = 64
CHUNKS = 4
# The bytes of x in a step.
STEP_BYTES = 128
_THREADS = 128


class Layout(NamedTuple):
    pattern: str
    # The kept values in a row of a chunk.
    width: int

    @property
    def group(self) -> int:
        return GROUPS[self.pattern]

    @property
    def step_columns(self) -> int:
        return 2 * CHUNKS * self.width

    @property
    def words(self) -> int:
        """Of metadata, for each thread and step."""
        return 2 if self.width == 16 else 1

    def shapes(self, *shape: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the values and of the metadata."""
        *batch, rows, columns = shape
        blocks = *batch, ceil_div(columns, self.step_columns), ceil_div(rows, SLAB_ROWS)
        return (*blocks, CHUNKS, SLAB_ROWS, self.width), (*blocks, self.words * _THREADS)


def layout_of(pattern: str, dtype: torch.dtype) -> Layout:
    """Every float has the same, so a cast changes only the values."""
    return Layout(pattern, 16 if dtype == torch.int8 else 2 * GROUPS[pattern])


def stored_layout(values: Tensor) -> Layout:
    return layout_of("1:2" if values.shape[-1] == 4 else "2:4", values.dtype)


def check_dense(op: str, weight: Tensor, pattern: str) -> None:
    check_choice(op, "pattern", pattern, tuple(GROUPS))
    if weight.dim() not in (2, 3):
        raise bad_argument(op, "weight", "be a matrix or a batch", f"shape {list(weight.shape)}")
    _check_elements(op, "weight", weight)
    if weight.dtype == torch.int8:
        check_choice(op, "pattern", pattern, ("2:4",))


def check_compressed(op: str, values: Tensor, metadata: Tensor, rows: int, columns: int) -> None:
    if values.dim() not in (5, 6):
        raise bad_argument(op, "weight.values", "have 5 or 6 dimensions", values.dim())
    _check_elements(op, "weight.values", values)
    if rows < 0 or columns < 0:
        raise bad_argument(op, "weight", "have no negative size", [rows, columns])
    shapes = stored_layout(values).shapes(*values.shape[:-5], rows, columns)
    check_shape(op, "weight.values", values, shapes[0])
    check_shape(op, "weight.metadata", metadata, shapes[1])
    check_dtype(op, "weight.metadata", metadata, torch.int32)


def check_sides(op: str, *sides: int) -> None:
    if max(sides) > SIZE_LIMIT:
        raise bad_argument(op, "input", "have sides under 2^31", list(sides))


def _check_elements(op: str, argument: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.float64:
        check_dtype(op, argument, tensor, *DTYPES)


def padded(dense: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to multiples of these."""
    return F.pad(dense, (0, -dense.shape[-1] % columns, 0, -dense.shape[-2] % rows))


def _metadata_sides(layout: Layout) -> tuple[int, ...]:
    """Within a step of a slab: word, warp, row of 8, chunk, half of 16 rows, group."""
    return layout.words, 4, 8, CHUNKS // layout.words, 2, 4 * layout.words


def _rearranged(tensor: Tensor, formula: str) -> Tensor:
    source, target = formula.split("->")
    lead = tensor.dim() - len(source)
    return tensor.permute(*range(lead), *(lead + source.index(name) for name in target))


def _shifts(beside: Tensor) -> Tensor:
    return torch.arange(0, 32, 4, device=beside.device, dtype=torch.int32)


def metadata_of(places: Tensor, layout: Layout) -> Tensor:
    """From the places, [..., rows, groups, kept], in a matrix of whole slabs and steps."""
    low, high = places[..., 0], places[..., -1]
    codes = low | high << 2 if layout.group == 4 else 0b0100 + 0b1010 * low
    words, warps, lines, chunks, halves, groups = _metadata_sides(layout)
    codes = codes.unflatten(-1, (codes.shape[-1] // (CHUNKS * groups), words, chunks, groups))
    codes = codes.unflatten(-5, (codes.shape[-5] // SLAB_ROWS, warps, halves, lines))
    codes = _rearranged(codes, "awhlsjcg->sajwlchg").flatten(-6).unflatten(-1, (-1, 8))
    return (codes << _shifts(codes)).sum(-1).to(torch.int32)


def _places(metadata: Tensor, layout: Layout) -> Tensor:
    codes = (metadata[..., None] >> _shifts(metadata) & 15).flatten(-2).long()
    codes = _rearranged(codes.unflatten(-1, _metadata_sides(layout)), "sajwlchg->awhlsjcg")
    codes = codes.flatten(-4).flatten(-5, -2)
    return torch.stack([codes & 3, codes >> 2] if layout.group == 4 else [codes >> 1 & 1], -1)


def grouped(dense: Tensor, group: int) -> Tensor:
    return dense.unflatten(-1, (dense.shape[-1] // group, group))


def gather(dense: Tensor, metadata: Tensor, pattern: str) -> Tensor:
    layout = layout_of(pattern, dense.dtype)
    groups = grouped(padded(dense, SLAB_ROWS, layout.step_columns), layout.group)
    kept: Any = groups.gather(-1, _places(metadata, layout)).flatten(-2)
    steps, slabs = metadata.shape[-3:-1]
    kept = kept.unflatten(-1, (steps, CHUNKS, layout.width)).unflatten(-4, (slabs, SLAB_ROWS))
    return _rearranged(kept, "arscw->sacrw").contiguous()


def expand(values: Tensor, metadata: Tensor, rows: int, columns: int) -> Tensor:
    layout = stored_layout(values)
    places = _places(metadata, layout)
    kept = _rearranged(values, "sacrw->arscw").reshape(places.shape)
    groups = kept.new_zeros(*places.shape[:-1], layout.group).scatter(-1, places, kept)
    return groups.flatten(-2)[..., :rows, :columns].contiguous()


def names_places(metadata: Tensor, pattern: str) -> bool:
    """Whether every code is one that the tensor cores know."""
    for shift in range(0, 32, 4):
        low, high = metadata >> shift & 3, metadata >> shift + 2 & 3
        if not (low < high if pattern == "2:4" else (low % 2 == 0) & (high == low + 1)).all():
            return False
    return True
