// Channels first. Shared memory holds a run of planes from each of a few images, and the lanes
// gather their fragments from it an element at a time.
#include "conv/depthwise/definition.cuh"
#include "conv/depthwise/rolling/band.cuh"
#include "conv/depthwise/run.cuh"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/math.cuh"

namespace hpc::conv::depthwise {
namespace {

template <class T>
struct Tile {
  const Task& task;
  const Stacks& tiling;
  char* shared;
  int first_channel, channels, first_image, images, top;

  __device__ int rows() const { return tiling.tile_bands * tiling.band_rows; }

  __device__ Run<T> source(int image) const {
    const Window& window = task.pass.rows;
    // Several planes are one run only with all their rows.
    const bool is_whole = tiling.warps > 1;
    return {task.source.plane<T>(first_image + image, first_channel),
            shared + image * tiling.source_bytes,
            channels,
            is_whole ? 0 : top - window.padding,
            is_whole ? window.source : rows() + window.taps - 1,
            window.source,
            task.pass.columns.source};
  }

  // Of `out`, or of the partner where there is none.
  __device__ Run<T> target(const Image& tensor, int image) const {
    return {tensor.plane<T>(first_image + image, first_channel),
            shared + tiling.images * tiling.source_bytes + image * tiling.target_bytes,
            channels,
            top,
            rows(),
            task.pass.rows.target,
            task.pass.columns.target};
  }

  // Teams of whole warps share out the images: `copy(image, member, members)`.
  template <class Copy>
  __device__ __forceinline__ void each_image(Copy copy) const {
    const int teams = min(tiling.warps, tiling.images), shift = __ffs(blockDim.x) - __ffs(teams);
#pragma unroll 1
    for (int image = threadIdx.x >> shift; image < images; image += teams) {
      copy(image, threadIdx.x & ((1 << shift) - 1), 1 << shift);
    }
  }

  __device__ __forceinline__ void fetch() const {
    each_image([&](int image, int member, int members) {
      source(image).fetch(member, members);
      if (!task.out.data) target(task.partner, image).fetch(member, members);
    });
    sm80::close_copy_group();
  }

  __device__ int strips() const { return images * tiling.tile_bands * tiling.strips; }

  struct Strip {
    int image, row, column;
  };

  // One that the tile lacks lies to the right of all tensors.
  __device__ Strip strip(int index, int column) const {
    const int band = thread_quotient(index, tiling.strips);
    const int image = thread_quotient(band, tiling.tile_bands);
    column += image < images ? (index - band * tiling.strips) * kStripColumns : 1 << 29;
    return {image, top + (band - image * tiling.tile_bands) * tiling.band_rows, column};
  }

  template <int kCount>
  __device__ auto source_cursor(const Strip& at) const {
    return source(at.image).template cursor<kCount>(threadIdx.x / kWarpSize,
                                                    at.row - task.pass.rows.padding,
                                                    at.column - task.pass.columns.padding);
  }

  // It has the strip's own rows alone, and starts `early` rows before them.
  template <int kCount>
  __device__ auto target_cursor(const Image& tensor, const Strip& at, int early = 0) const {
    auto cursor = target(tensor, at.image)
                      .template cursor<kCount>(threadIdx.x / kWarpSize, at.row - early, at.column);
    cursor.rows = min(max(task.pass.rows.target - at.row, 0), tiling.band_rows),
    cursor.row = -early;
    return cursor;
  }
};

// Calls `work(tile)` in the warps that have a channel, and then `finish(tile)` in all.
template <class T, class Start, class Work, class Finish>
__device__ __forceinline__ int each_tile(const Task& task, const Stacks& tiling, int& channel,
                                         Start start, Work work, Finish finish) {
  extern __shared__ Pack<float> shared[];
  const unsigned groups = gridDim.x / tiling.parts, part = blockIdx.x / groups;
  const int first = (blockIdx.x - part * groups) * tiling.warps;
  const unsigned tiles = ceil_div<unsigned>(tiling.bands, tiling.tile_bands);
  const unsigned jobs = ceil_div<unsigned>(task.pass.images, tiling.images) * tiles;
  const auto tile_of = [&](unsigned job) {
    const int stack = job / tiles, image = stack * tiling.images;
    return Tile<T>{task,
                   tiling,
                   reinterpret_cast<char*>(shared),
                   first,
                   min(tiling.warps, task.pass.filters - first),
                   image,
                   min(tiling.images, task.pass.images - image),
                   static_cast<int>(job - stack * tiles) * tiling.tile_bands * tiling.band_rows};
  };
  channel = first + threadIdx.x / kWarpSize;
  await_prior_kernels();
  tile_of(part).fetch();
  if (channel < task.pass.filters) start();
#pragma unroll 1
  for (unsigned job = part; job < jobs; job += tiling.parts) {
    const Tile<T> tile = tile_of(job);
    sm80::await_copy_groups<0>();
    __syncthreads();
    if (channel < task.pass.filters) work(tile);
    __syncthreads();
    if (job + tiling.parts < jobs) tile_of(job + tiling.parts).fetch();
    finish(tile);
  }
  return part;
}

// An inf or NaN has met the band's zeros, and may have spread.
template <class T>
__device__ __forceinline__ void mend(const Tile<T>& tile, int channel, float bias) {
  const Task& task = tile.task;
  __syncwarp();
#pragma unroll 1
  for (int image = 0; image < tile.images; ++image) {
    const Run<T> out = tile.target(task.out, image);
    const int size = (out.bottom - out.top) * out.width, first = threadIdx.x / kWarpSize * size;
#pragma unroll 1
    for (int i = threadIdx.x % kWarpSize; i < size; i += kWarpSize) {
      T& value = out.shared[out.skipped + first + i];
      if (!__hisnan(value)) continue;
      value = bias + filtered_at(task, task.source.plane<T>(tile.first_image + image, channel),
                                 channel, out.top + i / out.width, i % out.width);
    }
  }
}

template <class T, int kRows>
__global__ void __maxnreg__(128)
    stacks_filter_kernel(const __grid_constant__ Task task, const __grid_constant__ Stacks tiling) {
  int channel;
  uint32_t band[kRows][2];
  float bias = 0;
  const auto start = [&] {
    load_band(task, channel, band);
    if (task.filter.bias) bias = static_cast<const T*>(task.filter.bias)[channel];
  };
  const auto work = [&](const Tile<T>& tile) {
    float any = 0;
#pragma unroll 1
    for (int first = line(); first - line() < tile.strips(); first += kStrips) {
      const auto near = tile.strip(first, pair()), far = tile.strip(first + 8, pair());
      Cursor<InShared, 10> sources[] = {tile.template source_cursor<10>(near),
                                        tile.template source_cursor<10>(far)};
      Cursor<InShared, 2> outs[] = {tile.template target_cursor<2>(task.out, near, kRows - 1),
                                    tile.template target_cursor<2>(task.out, far, kRows - 1)};
      uint32_t next[2][4];
      const auto read = [&] {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const unsigned mask = sources[half].existing();
#pragma unroll
          for (int i = 0; i < 4; ++i)
            next[half][i] = sources[half].element(mask, i / 2 * 8 + i % 2);
          sources[half].advance();
        }
      };
      float open[kRows][4] = {};
      read();
#pragma unroll 1
      for (int row = 1 - kRows; row < tiling.band_rows; ++row) {
        const auto two = [&](int half, int i) { return halves(next[half][i], next[half][i + 1]); };
        roll<T>({two(0, 0), two(1, 0), two(0, 2), two(1, 2)}, band, open, bias);
        read();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float* sums = open[kRows - 1] + 2 * half;
          const float values[2][1] = {{sums[0]}, {sums[1]}};
          any += sums[0] + sums[1];
          outs[half].template write<T>(values);
        }
      }
    }
    if (__any_sync(kFullWarp, isnan(any))) mend(tile, channel, bias);
  };
  each_tile<T>(task, tiling, channel, start, work, [&](const Tile<T>& tile) {
    tile.each_image([&](int image, int member, int members) {
      const Run<T> out = tile.target(task.out, image);
      if (const T* residual = static_cast<const T*>(task.partner.data)) {
        residual += out.aligned - static_cast<T*>(task.out.data);
#pragma unroll 4
        for (int i = member * kPackSize<T>; i < out.end; i += members * kPackSize<T>) {
          (Pack<T>::load(out.shared + i) + Pack<T>::load(residual + i)).store(out.shared + i);
        }
      }
      out.template store<true>(task, member, members);
    });
  });
}

template <class T, int kRows>
__global__ void __maxnreg__(128) stacks_correlate_kernel(const __grid_constant__ Task task,
                                                         const __grid_constant__ Stacks tiling) {
  int channel;
  float products[kRows][4] = {}, bias = 0;
  const auto work = [&](const Tile<T>& tile) {
#pragma unroll 1
    for (int first = 0; first < tile.strips(); first += kStrips) {
      // The four lanes of a line have neighbouring strips, which lie in different banks.
      const auto strip = [&](int i) { return tile.strip(first + 4 * i + pair() / 2, line()); };
      const auto source = [&](int i) { return tile.template source_cursor<9>(strip(i)); };
      const auto other = [&](int i) {
        return tile.template target_cursor<1>(task.partner, strip(i));
      };
      Cursor<InShared, 9> sources[] = {source(0), source(1), source(2), source(3)};
      Cursor<InShared, 1> others[] = {other(0), other(1), other(2), other(3)};
      uint2 partners[kRows] = {};
#pragma unroll 2
      for (int row = 0; row < tiling.band_rows + task.pass.rows.taps - 1; ++row) {
        uint32_t near[4], far[4], beside[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const unsigned mask = sources[i].existing();
          near[i] = sources[i].element(mask, 0), far[i] = sources[i].element(mask, 8);
          beside[i] = others[i].element(others[i].existing(), 0);
          sources[i].advance(), others[i].advance();
        }
        const auto two = [](const uint32_t* values) { return halves(values[0], values[1]); };
        roll<T>({two(near), two(far), two(near + 2), two(far + 2)}, {two(beside), two(beside + 2)},
                partners, products, bias);
      }
    }
  };
  const int part = each_tile<T>(task, tiling, channel, [] {}, work, [](const Tile<T>&) {});
  if (channel < task.pass.filters)
    store_diagonals(task, task.partials(part, channel), products, bias);
}

}  // namespace

void roll_stacks(const Context& context, const Tiled<Stacks>& params) {
  const Task& task = params.task;
  const Stacks& tiling = params.tiling;
  const LaunchShape shape{int64_t{ceil_div(task.pass.filters, tiling.warps)} * tiling.parts,
                          tiling.warps * kWarpSize, tiling.shared_bytes};
  dispatch_rows(task, [&]<class T, int kRows>() {
    if (task.work() == kFilter)
      return launch<stacks_filter_kernel<T, kRows>>(context, shape, task, tiling);
    launch<stacks_correlate_kernel<T, kRows>>(context, shape, task, tiling);
  });
  finish_gradients(context, task);
}

}  // namespace hpc::conv::depthwise
