#include "core/rows.h"
#include "elementwise/transpose.h"
#include "elementwise/transpose/naive.cuh"
#include "elementwise/transpose/padded.cuh"
#include "elementwise/transpose/ragged.cuh"
#include "elementwise/transpose/shared.cuh"
#include "elementwise/transpose/swizzled.cuh"

namespace hpc::elementwise {
namespace {

template <auto kKernel>
void launch_tiles(const Context& context, const TransposeParams& params) {
  const TransposePlan& plan = *params.plan;
  const int64_t tiles =
      ceil_div(plan.batches, plan.tile_batches) * plan.tiles_down * plan.tiles_across;
  launch<kKernel>(context, {tiles, plan.threads, plan.shared_bytes}, plan, params.target,
                  params.source);
}

template <class T>
void transpose_as(const Context& context, const TransposeParams& params) {
  switch (params.plan->algorithm) {
    case TransposeAlgorithm::kNaive:
      return launch_tiles<transpose_naive<T>>(context, params);
    case TransposeAlgorithm::kShared:
      return launch_tiles<transpose_shared<T>>(context, params);
    case TransposeAlgorithm::kPadded:
      return launch_tiles<transpose_padded<T>>(context, params);
    case TransposeAlgorithm::kRagged:
      return dispatch_value<0, 1, 2>(
          params.plan->target_runs.joined + (params.plan->tile_batches > 1),
          [&]<int kWraps>() { launch_tiles<transpose_ragged<T, kWraps>>(context, params); });
    case TransposeAlgorithm::kSwizzled:
      return dispatch_value<8, 16>(params.plan->tile_rows / kPackSize<T>, [&]<int kSquares>() {
        launch_tiles<transpose_swizzled<T, kSquares>>(context, params);
      });
  }
}

}  // namespace

void transpose(const Context& context, const TransposeParams& params) {
  if (params.plan->item_bytes == 2) return transpose_as<uint16_t>(context, params);
  transpose_as<uint32_t>(context, params);
}

}  // namespace hpc::elementwise
