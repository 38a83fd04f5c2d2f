// The compiled shapes, which hpc_ops/conv/routes/depthwise/sliding.py lists too.
#pragma once

#include "conv/depthwise/sliding/channels_first.cuh"
#include "conv/depthwise/sliding/channels_last.cuh"

namespace hpc::conv::depthwise {

// A negative stride is that of a transposed pass. A filter is square, or has one row of up to four
// taps. The cells and the first count of registers are for channels last; with channels first a
// strip has seven cells, which keeps neighbouring threads in different banks.
template <Work kWork, int kRows, int kStride, int kCells, int kLastRegisters,
          int kFirstRegisters = 0>
struct Compiled {
  template <class T, int kWidth, int kChannels>
  using Shape =
      StripShape<T, kRows, kRows == 1 ? 4 : kRows, std::max(kStride, 1), std::max(-kStride, 1),
                 kWidth, kChannels, kWork != kCorrelate, kWork != kFilter>;

  template <class T>
  static bool launch_if_wanted(const Context& context, const Task& task, const Strips& tiling) {
    const int stride = task.pass.columns.stride, sign = task.pass.transposed && stride > 1 ? -1 : 1;
    if (task.work() != kWork || task.pass.rows.taps != kRows || sign * stride != kStride)
      return false;
    const int64_t groups = ceil_div(task.pass.filters, tiling.lanes * tiling.thread_channels);
    const LaunchShape shape{groups * tiling.parts, tiling.threads, tiling.shared_bytes};
    if (tiling.channels_last) {
      constexpr int kChannels = kRows == 7 ? 1 : 4 / sizeof(T);
      require(tiling.cells == kCells && tiling.thread_channels == kChannels, "the compiled strip");
      launch<channels_last_kernel<Shape<T, kCells, kChannels>, kLastRegisters>>(context, shape,
                                                                                task, tiling);
    } else if constexpr (kFirstRegisters > 0) {
      require(tiling.cells == 7 && tiling.thread_channels == 1, "the compiled strip");
      launch<channels_first_kernel<Shape<T, 7, 1>, kFirstRegisters>>(context, shape, task, tiling);
    }
    return tiling.channels_last || kFirstRegisters > 0;
  }
};

template <class T>
void slide_as(const Context& context, const Tiled<Strips>& params) {
  const auto launch_one_of = [&](auto... compiled) {
    require((compiled.template launch_if_wanted<T>(context, params.task, params.tiling) || ...),
            "a depthwise filter that was compiled");
  };
  launch_one_of(Compiled<kFilter, 1, 1, 8, 96>{}, Compiled<kCorrelate, 1, 1, 8, 128>{},
                Compiled<kBoth, 1, 1, 8, 168>{}, Compiled<kFilter, 3, 1, 7, 128, 96>{},
                Compiled<kCorrelate, 3, 1, 7, 168, 96>{}, Compiled<kBoth, 3, 1, 7, 255, 128>{},
                Compiled<kFilter, 3, 2, 4, 128, 128>{}, Compiled<kFilter, 3, -2, 4, 128, 128>{},
                Compiled<kCorrelate, 3, 2, 4, 168, 128>{}, Compiled<kFilter, 5, 1, 7, 255, 128>{},
                Compiled<kCorrelate, 5, 1, 7, 255, 128>{}, Compiled<kFilter, 5, 2, 4, 255, 168>{},
                Compiled<kFilter, 5, -2, 4, 168, 128>{}, Compiled<kCorrelate, 5, 2, 4, 255, 168>{},
                Compiled<kFilter, 7, 1, 7, 168, 168>{},
                Compiled<kCorrelate, 7, 1, 7, sizeof(T) == 2 ? 255 : 168, 168>{});
}

}  // namespace hpc::conv::depthwise
