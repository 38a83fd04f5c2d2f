"""The launches of the Hopper kernels that hold queries: forward, and the gradient of q."""

from collections.abc import Iterator
from typing import NamedTuple

from hpc_ops.attention.dealing import Dealing, deal, piece_count, section_rounds
from hpc_ops.attention.problem import Problem, Size
from hpc_ops.runtime.cards import Card

_DEPTHS = (64, 96, 128, 256)


class QueryTiling(NamedTuple):
    """Fills a `QueryTiling` of csrc/attention/sm90/query_tiling.h."""

    depth: int
    rows: int
    keys: int
    general: bool
    cluster: int
    dealing: Dealing

    def __str__(self) -> str:
        return f"{self.rows}x{self.keys}/cluster{self.cluster}"


def compiled_depth(size: Size) -> int:
    return min(depth for depth in _DEPTHS if depth >= max(size.depth, size.value_depth))


def query_tilings(card: Card, problem: Problem, rows: int, keys: int) -> Iterator[QueryTiling]:
    """The likely faster first."""
    size = problem.size
    group, pieces = size.heads // size.kv_heads, piece_count(problem, rows, size.queries)
    lanes = size.heads * (size.batch if problem.longest is None else 1)
    # A mask may hide other tiles from each head.
    clusters = [1, 2] if group % 2 == 0 and problem.mask_dtype is None else [1]
    # A cluster starts later, and saves a percent or two from then on.
    if lanes * pieces > 4 * card.multiprocessors:
        clusters.reverse()
    for cluster in clusters:
        dealing = deal(card.clusters(cluster), lanes // cluster, pieces, section_rounds(problem))
        yield QueryTiling(compiled_depth(size), rows, keys, problem.general, cluster, dealing)
