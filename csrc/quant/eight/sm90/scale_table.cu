#include "core/launch.cuh"
#include "quant/eight/sm90/scale_table.cuh"

namespace hpc::quant::eight {
namespace {

// A warp reads whole sectors of a few rows, and writes whole sectors of a few lines.
constexpr int kBlockSteps = 8, kBlockQuads = 32;

__global__ void __launch_bounds__(kBlockSteps* kBlockQuads)
    scale_table_kernel(const ScaleTable table, const Product product, int steps) {
  const unsigned parts = ceil_div(steps, kBlockSteps);
  const int step = blockIdx.x % parts * kBlockSteps + threadIdx.x % kBlockSteps;
  const int quad = blockIdx.x / parts * kBlockQuads + threadIdx.x / kBlockSteps;
  const bool is_x = quad < table.row_quads;
  const Factor factor = is_x ? product.x : product.weight;
  const auto scale = [&](int i) {
    const int row = is_x ? 4 * quad + i : column_of_slot(4 * (quad - table.row_quads) + i);
    return factor.scales[scale_index(factor.layout, row) + step * factor.layout.step_stride];
  };
  await_prior_kernels();
  if (step >= steps || quad >= table.line_quads) return;
  table.quads[int64_t{step} * table.line_quads + quad] = {scale(0), scale(1), scale(2), scale(3)};
}

}  // namespace

void ScaleTable::write(const Context& context, const Product& product) const {
  const int steps = ceil_div(product.depth, kStepDepth);
  const int64_t blocks = int64_t{ceil_div(steps, kBlockSteps)} * ceil_div(line_quads, kBlockQuads);
  launch<scale_table_kernel>(context, {blocks, kBlockSteps * kBlockQuads}, *this, product, steps);
}

}  // namespace hpc::quant::eight
