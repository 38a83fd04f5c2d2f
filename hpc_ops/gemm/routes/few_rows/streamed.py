"""`few_rows`: the Hopper kernel, which streams the large factor through the copy engine."""

from typing import NamedTuple

from hpc_ops.gemm.operands import Layout
from hpc_ops.gemm.problem import Product
from hpc_ops.gemm.routes.few_rows.cuts import Cut
from hpc_ops.gemm.routes.few_rows.views import View
from hpc_ops.runtime.library import launch


class Flow(NamedTuple):
    """Fills a `Flow` of csrc/gemm/few_rows/sm90/few_rows.h."""

    stages: int
    prefetched: int
    notice: int
    ahead: int
    evicts: bool
    prefetches_thin: bool


class StreamedLaunch(NamedTuple):
    view: View
    x: Layout
    weight: Layout
    cut: Cut
    flow: Flow

    def __str__(self) -> str:
        return f"{self.cut}/stages{self.flow.stages}"

    def run(self, device: int, product: Product) -> None:
        view, x_layout, weight_layout, cut, flow = self
        x, weight = (product.x, x_layout), (product.weight, weight_layout)
        large, thin = (x, weight) if cut.swapped else (weight, x)
        output, partials = view.output(product), cut.partials(view.size, product.x)
        launch("gemm_few_rows", device, large, thin, output, partials, view.dtype_code, cut, flow)
