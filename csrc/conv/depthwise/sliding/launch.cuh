// The compiled shapes. `SHAPES` in hpc_ops/conv/routes/depthwise/sliding.py lists them too.
#pragma once

#include "conv/depthwise/sliding/channels_first.cuh"
#include "conv/depthwise/sliding/channels_last.cuh"

namespace hpc::conv::depthwise {

// A negative stride is that of a transposed pass.
template <class T, bool kChannelsLast, Work kWork, int kRows, int kColumns, int kStride, int kCells,
          int kChannels, int kRegisters>
bool launch_if_wanted(const Context& context, const Tiled<Strips>& params) {
  using S = StripShape<T, kRows, kColumns, std::max(kStride, 1), std::max(-kStride, 1), kCells,
                       kChannels, kWork != kCorrelate, kWork != kFilter>;
  const auto& [task, tiling] = params;
  const Window &rows = task.pass.rows, &columns = task.pass.columns;
  const int stride = task.pass.transposed && columns.stride > 1 ? -columns.stride : columns.stride;
  if (task.work() != kWork || rows.taps != kRows || stride != kStride || tiling.cells != kCells ||
      tiling.thread_channels != kChannels) {
    return false;
  }
  const int64_t groups = ceil_div(task.pass.filters, tiling.lanes * kChannels);
  const LaunchShape shape{groups * tiling.parts, tiling.threads, tiling.shared_bytes};
  if constexpr (kChannelsLast) {
    launch<channels_last_kernel<S, kRegisters>>(context, shape, task, tiling);
  } else {
    launch<channels_first_kernel<S, kRegisters>>(context, shape, task, tiling);
  }
  return true;
}

template <class T>
bool slide_channels_last(const Context& context, const Tiled<Strips>& params) {
  const auto shape = [&]<Work kWork, int kRows, int kColumns, int kStride, int kCells,
                         int kRegisters, int kChannels = 4 / sizeof(T)>() {
    return launch_if_wanted<T, true, kWork, kRows, kColumns, kStride, kCells, kChannels,
                            kRegisters>(context, params);
  };
#define HPC_SHAPE(...) shape.template operator()<__VA_ARGS__>()
  return HPC_SHAPE(kFilter, 1, 4, 1, 8, 96) || HPC_SHAPE(kCorrelate, 1, 4, 1, 8, 128) ||
         HPC_SHAPE(kBoth, 1, 4, 1, 8, 168) || HPC_SHAPE(kFilter, 3, 3, 1, 7, 128) ||
         HPC_SHAPE(kCorrelate, 3, 3, 1, 7, 168) || HPC_SHAPE(kBoth, 3, 3, 1, 7, 255) ||
         HPC_SHAPE(kBoth, 3, 3, 1, 4, 168) || HPC_SHAPE(kFilter, 3, 3, 2, 4, 128) ||
         HPC_SHAPE(kFilter, 3, 3, -2, 4, 128) || HPC_SHAPE(kCorrelate, 3, 3, 2, 4, 168) ||
         HPC_SHAPE(kFilter, 5, 5, 1, 7, 255) || HPC_SHAPE(kCorrelate, 5, 5, 1, 7, 255) ||
         HPC_SHAPE(kFilter, 5, 5, 2, 4, 255) || HPC_SHAPE(kFilter, 5, 5, -2, 4, 255) ||
         HPC_SHAPE(kCorrelate, 5, 5, 2, 4, 255) || HPC_SHAPE(kFilter, 7, 7, 1, 7, 168, 1) ||
         HPC_SHAPE(kCorrelate, 7, 7, 1, 7, 168, 1);
}

template <class T>
bool slide_channels_first(const Context& context, const Tiled<Strips>& params) {
  const auto shape = [&]<Work kWork, int kTaps, int kStride, int kRegisters>() {
    return launch_if_wanted<T, false, kWork, kTaps, kTaps, kStride, 7, 1, kRegisters>(context,
                                                                                      params);
  };
  return HPC_SHAPE(kFilter, 3, 1, 96) || HPC_SHAPE(kCorrelate, 3, 1, 96) ||
         HPC_SHAPE(kBoth, 3, 1, 128) || HPC_SHAPE(kFilter, 3, 2, 128) ||
         HPC_SHAPE(kFilter, 3, -2, 128) || HPC_SHAPE(kCorrelate, 3, 2, 128) ||
         HPC_SHAPE(kFilter, 5, 1, 128) || HPC_SHAPE(kCorrelate, 5, 1, 128) ||
         HPC_SHAPE(kFilter, 5, 2, 168) || HPC_SHAPE(kFilter, 5, -2, 168) ||
         HPC_SHAPE(kCorrelate, 5, 2, 168) || HPC_SHAPE(kFilter, 7, 1, 168) ||
         HPC_SHAPE(kCorrelate, 7, 1, 168);
#undef HPC_SHAPE
}

template <class T>
void slide_as(const Context& context, const Tiled<Strips>& params) {
  require(params.tiling.channels_last ? slide_channels_last<T>(context, params)
                                      : slide_channels_first<T>(context, params),
          "a depthwise filter that was compiled");
}

}  // namespace hpc::conv::depthwise
