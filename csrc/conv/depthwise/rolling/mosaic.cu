// Channels last. Rows of the mosaic stream through shared memory as they are, and a warp parts its
// four channels in registers.
#include "conv/depthwise/definition.cuh"
#include "conv/depthwise/packs.cuh"
#include "conv/depthwise/rolling/band.cuh"
#include "core/launch.cuh"
#include "core/rows.h"

namespace hpc::conv::depthwise {
namespace {

constexpr int kPanelColumns = kStrips * kStripColumns, kChannels = 4, kMostThreads = 256;
// For each eight channels, the threads that copy them.
constexpr int kCopiers = 2 * kWarpSize;
// A row of eight channels in shared memory. A gap after each 16 columns spreads them over the
// banks.
constexpr int kOctetBytes = 146 * 16;
constexpr int kFilterStages = 6, kCorrelateStages = 4;

__device__ constexpr int offset_of(int column) { return (column + column / 16) * 16; }

struct Block {
  int part, first, top, rows;
  int octet, column;  // What the thread copies.
  int stage_bytes;

  __device__ Block(const Mosaic& tiling) {
    const unsigned groups = gridDim.x / tiling.parts, octets = tiling.warps / 2;
    part = blockIdx.x / groups;
    first = (blockIdx.x - part * groups) * tiling.warps * kChannels;
    top = part * tiling.part_rows;
    rows = min(tiling.part_rows, tiling.panels * tiling.row_period - top);
    column = threadIdx.x / octets, octet = threadIdx.x - column * octets;
    stage_bytes = octets * kOctetBytes;
  }

  __device__ int channel() const { return first + threadIdx.x / kWarpSize * kChannels; }
  __device__ int copied(int index) const {
    return octet * kOctetBytes + offset_of(column) + offset_of(index * kCopiers);
  }
  static __device__ int warp_offset() {
    return threadIdx.x / kCopiers * kOctetBytes + threadIdx.x / kWarpSize % 2 * 8;
  }
};

// Goes down the mosaic's rows, and knows where a tensor has the packs that the thread copies.
template <bool kIsSource>
struct Walk {
  static constexpr int kCount = kIsSource ? 3 : 2;
  const Pass& pass;
  const Mosaic& tiling;
  const Block& block;
  const Image& tensor;
  int row, panel;
  uint16_t* tops[kCount];  // Null between the images.

  __device__ Walk(const Pass& pass, const Mosaic& tiling, const Block& block, const Image& tensor)
      : pass(pass), tiling(tiling), block(block), tensor(tensor) {
    const unsigned at = block.top + tiling.row_period - (kIsSource ? pass.rows.padding : 0);
    panel = at / tiling.row_period - 1, row = at % tiling.row_period;
    enter_panel();
  }

  // Returns whether an image has this column.
  __device__ bool locate(int index, unsigned& image, unsigned& column) const {
    const int at = panel * kPanelColumns + block.column + index * kCopiers -
                   (kIsSource ? pass.columns.padding : 0);
    image = static_cast<unsigned>(at) / tiling.column_period;
    column = at - image * tiling.column_period;
    return at >= 0 && image < pass.images &&
           column < (kIsSource ? pass.columns.source : pass.columns.target);
  }

  __device__ __forceinline__ void enter_panel() {
    const int channel = block.first + block.octet * 8;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      unsigned image, column;
      const bool exists = locate(i, image, column) && channel < pass.filters;
      tops[i] = exists ? tensor.plane<uint16_t>(image, channel) + column * tensor.strides.column
                       : nullptr;
    }
  }

  __device__ bool has(int index) const {
    return tops[index] && row < (kIsSource ? pass.rows.source : pass.rows.target);
  }
  __device__ uint16_t* at(int index) const { return tops[index] + row * tensor.strides.row; }

  __device__ __forceinline__ void advance() {
    if (++row < tiling.row_period) return;
    row = 0, ++panel;
    enter_panel();
  }

  // Copies this row, or zeros if it is not wanted, and moves on.
  __device__ __forceinline__ void fetch(uint32_t stage, bool wanted) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sm80::copy_pack(stage + block.copied(i), at(i), wanted && has(i),
                      i < 2 || block.column < kStripColumns);
    }
    advance();
  }
};

// One of a column's four channels, beside that of another column.
__device__ __forceinline__ uint32_t parted(uint2 first, uint2 second, int channel) {
  return channel < 2 ? halves(first.x, second.x, channel % 2)
                     : halves(first.y, second.y, channel % 2);
}

__device__ __forceinline__ uint2& column_at(char* row, int column) {
  return *reinterpret_cast<uint2*>(row + offset_of(column));
}

template <class T>
__device__ __forceinline__ bool may_hold_nan(const Pack<T>& pack) {
  using Two = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
  const auto two = [&](int i) { return bits_as<Two>(pack.words[i]); };
  const Two most = __hmax2_nan(__hmax2_nan(two(0), two(1)), __hmax2_nan(two(2), two(3)));
  return !__hbeq2(most, most);
}

template <class T>
__device__ __forceinline__ void finish_row(const Task& task, const Walk<false>& out, char* stage) {
  const T* bias = static_cast<const T*>(task.filter.bias);
  const auto own = [&](int i) { return reinterpret_cast<T*>(stage + out.block.copied(i)); };
  if (may_hold_nan(Pack<T>::load(own(0))) | may_hold_nan(Pack<T>::load(own(1)))) {
    // An inf or NaN has met the band's zeros, and may have spread.
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      const int channel = out.block.first + out.block.octet * 8 + i % 8;
      unsigned image, column;
      T& value = own(i / 8)[i % 8];
      const bool exists = (i < 8 ? out.has(0) : out.has(1)) && out.locate(i / 8, image, column);
      if (!exists || !__hisnan(value)) continue;
      value = filtered_at(task, task.source.plane<T>(image, channel), channel, out.row, column) +
              (bias ? static_cast<float>(bias[channel]) : 0.0f);
    }
  }
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    if (!(i ? out.has(1) : out.has(0))) continue;
    T* const target = reinterpret_cast<T*>(i ? out.at(1) : out.at(0));
    Pack<T> pack = Pack<T>::load(own(i));
    if (const T* residual = static_cast<const T*>(task.partner.data)) {
      residual += target - static_cast<T*>(task.out.data);
      if (out.row + 2 < task.pass.rows.target) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(residual + 2 * task.out.strides.row));
      }
      pack = pack + Pack<T>::load(residual);
    }
    store_finished<true>(task, pack, target, 0, kPackSize<T>);
  }
}

// Calls `fetch(stage, step)` ahead of `work(stage, step)`, before each of which the block meets.
// `start()` runs while the first rows are on their way.
template <int kStages, class Fetch, class Start, class Work>
__device__ __forceinline__ void stream(int steps, int stage_bytes, Fetch fetch, Start start,
                                       Work work) {
  int stage = 0;
  const auto fetch_next = [&](int step) {
    if (step < steps) fetch(stage, step);
    sm80::close_copy_group();
    stage = stage == (kStages - 1) * stage_bytes ? 0 : stage + stage_bytes;
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch_next(step);
  start();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    sm80::await_copy_groups<kStages - 2>();
    __syncthreads();
    fetch_next(step + kStages - 1);
    work(stage, step);
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kMostThreads, 1)
    mosaic_filter_kernel(const __grid_constant__ Task task, const __grid_constant__ Mosaic tiling) {
  extern __shared__ Pack<float> shared[];
  const Block block(tiling);
  char* const stages = reinterpret_cast<char*>(shared);
  char* const results = stages + kFilterStages * block.stage_bytes;
  Walk<true> source(task.pass, tiling, block, task.source);
  Walk<false> out(task.pass, tiling, block, task.out);
  await_prior_kernels();

  uint32_t bands[kChannels][kRows][2];
  float biases[kChannels] = {}, open[kChannels][kRows][4] = {};
  const auto load_filters = [&] {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const int channel = min(block.channel() + c, task.pass.filters - 1);
      load_band(task, channel, bands[c]);
      if (task.filter.bias) biases[c] = static_cast<const T*>(task.filter.bias)[channel];
    }
  };

  // The lane's two strips are neighbours, and so share the eight columns in the middle.
  const int own = Block::warp_offset() + offset_of(16 * line() + pair());
  const int steps = block.rows + kRows - 1;
  stream<kFilterStages>(
      steps + 1, block.stage_bytes,
      [&](int stage, int step) {
        source.fetch(sm80::shared_address(stages + stage), step < steps);
      },
      load_filters,
      [&](int stage, int step) {
        // The last step's results leave while the tensor cores work.
        char* const finished = results + (~step & 1) * block.stage_bytes;
        Pack<T> packs[2];
        uint2 columns[6];
#pragma unroll
        for (int i = 0; i < 6; ++i) columns[i] = column_at(stages + stage + own, i / 2 * 8 + i % 2);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          packs[i] = Pack<T>::load(reinterpret_cast<T*>(finished + block.copied(i)));
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const auto eight = [&](int i) { return parted(columns[2 * i], columns[2 * i + 1], c); };
          roll<T>({eight(0), eight(1), eight(1), eight(2)}, bands[c], open[c]);
        }
        const bool is_plain = !task.partner.data && task.filter.activation == Activation::kNone &&
                              !(may_hold_nan(packs[0]) | may_hold_nan(packs[1]));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          sm80::store_if(is_plain && step >= kRows && out.has(i), out.at(i),
                         bits_as<uint4>(packs[i]));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto sum = [&](int c) { return open[c][kRows - 1][i] + biases[c]; };
          column_at(results + (step & 1) * block.stage_bytes + own, i / 2 * 8 + i % 2) = {
              pack_pair<T>(sum(0), sum(1)), pack_pair<T>(sum(2), sum(3))};
        }
        if (step < kRows) return;
        if (!is_plain) finish_row<T>(task, out, finished);
        out.advance();
      });
}

template <class T, int kRows>
__global__ void __launch_bounds__(kMostThreads, 1)
    mosaic_correlate_kernel(const __grid_constant__ Task task,
                            const __grid_constant__ Mosaic tiling) {
  extern __shared__ Pack<float> shared[];
  const Block block(tiling);
  char* const stages = reinterpret_cast<char*>(shared);
  Walk<true> source(task.pass, tiling, block, task.source);
  Walk<false> partner(task.pass, tiling, block, task.partner);
  await_prior_kernels();

  // The lane has one column of four neighbouring strips.
  const int own = Block::warp_offset() + offset_of(16 * pair() + line());
  uint2 partners[kChannels][kRows] = {};
  float products[kChannels][kRows][4] = {}, biases[kChannels] = {};
  stream<kCorrelateStages>(
      block.rows + task.pass.rows.taps - 1, 2 * block.stage_bytes,
      [&](int stage, int step) {
        const uint32_t address = sm80::shared_address(stages + stage);
        source.fetch(address, true);
        partner.fetch(address + block.stage_bytes, step < block.rows);
      },
      [] {},
      [&](int stage, int) {
        uint2 sources[5], others[4];
#pragma unroll
        for (int i = 0; i < 5; ++i) {
          sources[i] = column_at(stages + stage + own, i * 8);
          if (i < 4) others[i] = column_at(stages + stage + block.stage_bytes + own, i * 8);
        }
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const auto two = [&](const uint2* columns) { return parted(columns[0], columns[1], c); };
          roll<T>({two(sources), two(sources + 1), two(sources + 2), two(sources + 3)},
                  {two(others), two(others + 2)}, partners[c], products[c], biases[c]);
        }
      });
  if (block.channel() >= task.pass.filters) return;
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    store_diagonals(task, task.partials(block.part, block.channel() + c), products[c], biases[c]);
  }
}

}  // namespace

void roll_mosaic(const Context& context, const Tiled<Mosaic>& params) {
  const Task& task = params.task;
  const Mosaic& tiling = params.tiling;
  const int64_t groups = ceil_div(task.pass.filters, tiling.warps * kChannels);
  const LaunchShape shape{groups * tiling.parts, tiling.warps * kWarpSize, tiling.shared_bytes};
  dispatch_rows(task, [&]<class T, int kRows>() {
    if (task.work() == kFilter)
      return launch<mosaic_filter_kernel<T, kRows>>(context, shape, task, tiling);
    launch<mosaic_correlate_kernel<T, kRows>>(context, shape, task, tiling);
  });
  finish_gradients(context, task);
}

}  // namespace hpc::conv::depthwise
