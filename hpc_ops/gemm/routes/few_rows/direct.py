"""`vector`: the portable kernels, which read factors of any layout straight into registers."""

from typing import NamedTuple

from hpc_ops.gemm.problem import Product
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.gemm.routes.few_rows.views import View
from hpc_ops.runtime.library import launch


class Team(NamedTuple):
    """Fills a `Team` of csrc/gemm/vector/vector.h."""

    warps: int
    depth_warps: int
    depth_lanes: int


class VectorLaunch(NamedTuple):
    view: View
    cut: Cut
    team: Team
    k_major: bool
    prefetches: bool
    ahead: int

    def __str__(self) -> str:
        return f"{self.cut}/warps{self.team.warps}x{self.team.depth_lanes}"

    def run(self, device: int, product: Product) -> None:
        view, cut, *rest = self
        x, weight = (product.x, view.x), (product.weight, view.weight)
        large, thin = (x, weight) if cut.swapped else (weight, x)
        output, partials = view.output(product), cut.partials(view.size, product.x)
        launch("gemm_vector", device, large, thin, output, partials, view.dtype_code, cut, *rest)


class DotsLaunch(NamedTuple):
    view: View
    lanes: int
    threads: int
    prefetches: bool

    def __str__(self) -> str:
        return f"dots{self.lanes}/{self.threads}"

    def run(self, device: int, product: Product) -> None:
        view, *rest = self
        x, weight = (product.x, view.x), (product.weight, view.weight)
        launch("gemm_dots", device, x, weight, view.output(product), view.dtype_code, *rest)
