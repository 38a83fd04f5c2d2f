// A product's rows are filters, its columns pixels, and its depth four taps of four channels. So
// a lane's share of the second factor is one pixel of the halo, whatever the stride and dilation.
#include "conv/narrow/output.cuh"
#include "conv/narrow/stem_halo.cuh"

namespace hpc::conv::narrow {
namespace {

// A warp's patch. A lane ends up with four neighbouring filters of four neighbouring pixels in each
// row, so it stores quads in either memory format.
constexpr int kPatchFilters = 32, kPatchRows = 4, kPatchColumns = 16;
constexpr int kStepTaps = 4, kStepFragments = 2 * kWarpSize;

struct Job {
  Geometry g;
  Image x;
  const uint16_t* weight;
  WeightStrides strides;
  Output y;
  Tiles tiles;
  StemHalo halo;
  Box patches;  // Of a tile: by row, column and filters.
  FastDivmod steps, kernel_w;
};

__device__ __forceinline__ void load_weights(const Job& job, int first_filter, uint4* fragments) {
  const Geometry& g = job.g;
  const WeightStrides& strides = job.strides;
  const int count = job.patches.columns.divisor * job.steps.divisor * kStepFragments;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    int step, column;
    const int chunk = job.steps.divmod(step, i / kStepFragments), lane = i % kWarpSize;
    const int row = job.kernel_w.divmod(column, step * kStepTaps + lane % 4);
    const int filter = first_filter + chunk * kPatchFilters + lane / 4 * 4 + i / kWarpSize % 2 * 2;
    const auto pair = [&](int k, int c) {
      const uint16_t* first = job.weight + k * strides.filter + c * strides.channel +
                              row * strides.row + column * strides.column;
      return load_pair(first, strides.channel,
                       k < g.filters && row < g.kernel_h ? g.channels - c : 0);
    };
    fragments[i] = {pair(filter, 0), pair(filter + 1, 0), pair(filter, 2), pair(filter + 1, 2)};
  }
}

// sums[row][pixel / 2][filter / 2][filter % 2 * 2 + pixel % 2].
using Sums = float[kPatchRows][2][2][4];

template <class T, bool kIsPlanar>
__device__ __forceinline__ void store(const Output& y, const Sums& sums, const Spot& spot,
                                      int filter) {
  const Image& image = y.image;
  const int pixels = image.width - spot.column, filters = image.channels - filter;
  const int lines = kIsPlanar ? filters : pixels, length = kIsPlanar ? pixels : filters;
  const int line_stride = kIsPlanar ? image.channel_stride : image.pixel_stride;
  const int row_stride = image.width * image.pixel_stride;
  const int64_t first = image.offset(spot, filter);
  uint2 quads[kPatchRows][4];
  const auto for_each_quad = [&](auto visit) {
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
#pragma unroll
      for (int line = 0; line < 4; ++line) {
        visit(row, line, spot.row + row < image.height && line < lines && length > 0,
              first + int64_t{row} * row_stride + int64_t{line} * line_stride);
      }
    }
  };
  for_each_quad([&](int row, int line, bool, int64_t) {
    const auto sum = [&](int i) {
      const int p = kIsPlanar ? i : line, k = kIsPlanar ? line : i;
      return sums[row][p / 2][k / 2][k % 2 * 2 + p % 2];
    };
    quads[row][line] = {pack_pair<T>(sum(0), sum(1)), pack_pair<T>(sum(2), sum(3))};
  });
  if (y.is_plain && (kIsPlanar ? image.width : image.channels) % 4 == 0) {
    const uint32_t floor = y.floor<T>();
    return for_each_quad([&](int row, int line, bool exists, int64_t offset) {
      const uint2 quad = quads[row][line];
      sm80::store_if(exists, image.data + offset,
                     uint2{larger<T>(quad.x, floor), larger<T>(quad.y, floor)});
    });
  }
  for_each_quad([&](int row, int line, bool exists, int64_t offset) {
    if (exists) finish_quad<T>(y, quads[row][line], offset, 1, length);
  });
}

template <class T, bool kIsPlanar>
__global__ void __launch_bounds__(kThreads, 2)
    stem_forward_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char memory[];
  const Geometry& g = job.g;
  const StemHalo& halo = job.halo;
  const int steps = job.steps.divisor, chunks = job.patches.columns.divisor;
  auto* fragments = reinterpret_cast<uint4*>(memory + halo.bytes());
  auto* biases = reinterpret_cast<float*>(fragments + chunks * steps * kStepFragments);
  auto* taps = reinterpret_cast<int*>(biases + chunks * kPatchFilters);
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int first_filter = job.tiles.slab() * chunks * kPatchFilters;
  halo.clear_zeros(memory);
  for (int i = threadIdx.x; i < steps * kStepTaps; i += kThreads) taps[i] = halo.tap_offset(g, i);
  await_prior_kernels();
  load_weights(job, first_filter, fragments);
  for (int i = threadIdx.x; i < chunks * kPatchFilters; i += kThreads) {
    biases[i] = job.y.bias<T>(first_filter + i);
  }

  const int row_bytes = halo.offset(g.stride_h, 0), pair_bytes = halo.offset(0, 2 * g.stride_w);
  for (int tile = job.tiles.worker(); tile < job.tiles.all.count();
       tile += job.tiles.tiling.workers) {
    const Spot corner = job.tiles.corner(tile);
    halo.load<8>(memory, job.x, first_read(g, corner));
    __syncthreads();
    for (int index = warp; index < job.patches.count(); index += kWarps) {
      const auto [patch_row, patch_column, chunk] = job.patches.at(index);
      const int row = patch_row * kPatchRows, column = patch_column * kPatchColumns;
      if (corner.row + row >= g.out_height || corner.column + column >= g.out_width) continue;
      const int own_filter = chunk * kPatchFilters + lane / 4 * 4;
      const auto bias = Pack<float, 4>::load(biases + own_filter);
      Sums sums;
#pragma unroll
      for (int i = 0; i < kPatchRows * 16; ++i) {
        sums[i / 16][i / 8 % 2][i / 4 % 2][i % 4] = bias[i / 2 % 4];
      }
      const int first =
          halo.offset(row * g.stride_h, (column + lane / 8 * 4 + lane / 4 % 2) * g.stride_w);
      const auto* weights =
          reinterpret_cast<const Fragment*>(fragments) + chunk * steps * kStepFragments + lane;
      const auto add_step = [&](int step, auto read) {
        const int tap = first + taps[step * kStepTaps + lane % 4];
        const Fragment low = weights[step * kStepFragments];
        const Fragment high = weights[step * kStepFragments + kWarpSize];
#pragma unroll
        for (int i = 0; i < 2 * kPatchRows; ++i) {
          const uint2 pixel = read(tap + (i / 2 * row_bytes + i % 2 * pair_bytes));
          sm80::multiply_add<T>(sums[i / 2][i % 2][0], low, pixel.x, pixel.y);
          sm80::multiply_add<T>(sums[i / 2][i % 2][1], high, pixel.x, pixel.y);
        }
      };
      // Only the last step may lack taps.
      add_step(steps - 1, [&](int offset) { return halo.read(memory, offset); });
#pragma unroll 2
      for (int step = 0; step < steps - 1; ++step) {
        add_step(step,
                 [&](int offset) { return *reinterpret_cast<const uint2*>(memory + offset); });
      }
      store<T, kIsPlanar>(job.y, sums, corner + Spot{0, row, column + lane % 4 * 4},
                          first_filter + own_filter);
    }
    __syncthreads();
  }
}

}  // namespace

void stem_forward(const Context& context, const ImageParams& params) {
  const Layer& layer = params.layer;
  const Geometry& g = layer.geometry;
  const Tiling& t = layer.tiling;
  const int chunks = ceil_div(g.filters, t.slabs * kPatchFilters);
  const int steps = ceil_div(g.kernel_h * g.kernel_w, kStepTaps);
  const Job job{g,
                x_image(params.source, layer),
                static_cast<const uint16_t*>(params.weight),
                layer.weight_strides,
                {y_image(params.target, layer), params.fusion},
                {t, g.batch, g.out_height, g.out_width},
                {g, t},
                {t.rows / kPatchRows, t.columns / kPatchColumns, chunks},
                steps,
                g.kernel_w};
  const int bytes = job.halo.bytes() + chunks * steps * kStepFragments * kPackBytes +
                    4 * (chunks * kPatchFilters + steps * kStepTaps);
  dispatch_half(layer.dtype, [&]<class T>() {
    dispatch_value<false, true>(layer.y_is_planar, [&]<bool kIsPlanar>() {
      launch<stem_forward_kernel<T, kIsPlanar>>(context, job.tiles.launch_shape(bytes), job);
    });
  });
}

}  // namespace hpc::conv::narrow
