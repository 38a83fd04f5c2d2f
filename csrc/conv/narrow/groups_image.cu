// A band's weights for one tap are a block-diagonal 16 x 16 matrix, held in registers.
// The input's gradient is the same convolution of y, spread out by the stride, with the weights
// flipped and transposed.
#include "conv/narrow/groups_halo.cuh"
#include "conv/narrow/output.cuh"

namespace hpc::conv::narrow {
namespace {

struct Job {
  Geometry g;
  Image x;
  Spread spread;
  const uint16_t* weight;
  WeightStrides strides;  // `filter` is within a group.
  int64_t group_stride;
  int width;  // Of a group.
  Output y;
  Tiles tiles;
  GroupsHalo halo;

  __device__ __forceinline__ const uint16_t* weights_of(int filter) const {
    return weight + filter / width * group_stride + filter % width * strides.filter;
  }

  __device__ __forceinline__ int64_t tap_offset(int tap) const {
    return tap / kSide * strides.row + tap % kSide * strides.column;
  }
};

// The zeros off the diagonal make NaN of another group's infinity or NaN. So a NaN is worked out
// again, from its own group alone.
template <class T>
__device__ __noinline__ uint32_t exact_pair(const Job& job, Spot output, int first_filter) {
  const Geometry& g = job.g;
  const uint16_t* weights = job.weights_of(first_filter);
  const auto value = [](const uint16_t* at) { return static_cast<float>(bits_as<T>(*at)); };
  float low = job.y.bias<T>(first_filter), high = job.y.bias<T>(first_filter + 1);
#pragma unroll 1
  for (int tap = 0; tap < kTaps && !(isnan(low) && isnan(high)); ++tap) {
    Spot spot =
        first_read(g, output) + Spot{0, tap / kSide * g.dilation_h, tap % kSide * g.dilation_w};
    if (!job.spread.find(job.x, spot)) continue;
#pragma unroll 1
    for (int c = 0; c < job.width; ++c) {
      const float x = value(job.x.data + job.x.offset(spot, (first_filter & -job.width) + c));
      const uint16_t* weight = weights + job.tap_offset(tap) + c * job.strides.channel;
      low += x * value(weight);
      high += x * value(weight + job.strides.filter);
    }
  }
  return pack_pair<T>(low, high);
}

template <class T>
__device__ __forceinline__ uint32_t largest(const uint4& v) {
  return larger<T>(larger<T>(v.x, v.y), larger<T>(v.z, v.w));
}

template <class T>
__device__ __forceinline__ bool has_nan(uint32_t pair) {
  const float2 values = unpack_pair<T>(pair);
  return isnan(values.x) || isnan(values.y);
}

// Returns whether the thread's packs are right, as they are unless one holds a NaN.
template <class T>
__device__ __forceinline__ bool store_plainly(const Job& job, const char* sums, const Spot& corner,
                                              int first_filter) {
  const Image& y = job.y.image;
  const int count = job.halo.tile.count(), pack = threadIdx.x % kPixelPacks;
  const int filter = first_filter + pack * kPackChannels;
  const uint32_t floor = job.y.floor<T>();
  uint32_t most = 0;
  for_each_pixel<kPixelPacks>(y, job.halo.tile, corner, {}, [&](int place, int pixel) {
    const uint4 v =
        *reinterpret_cast<const uint4*>(sums + min(place, count - 1) * kPitch + pack * kPackBytes);
    most = larger<T>(most, largest<T>(v));
    sm80::store_if((place < count) & (pixel >= 0) & (filter < y.channels),
                   y.data + filter + int64_t{pixel} * y.channels,
                   uint4{larger<T>(v.x, floor), larger<T>(v.y, floor), larger<T>(v.z, floor),
                         larger<T>(v.w, floor)});
  });
  return !has_nan<T>(most);
}

template <class T>
__device__ __forceinline__ void store_tile(const Job& job, const char* sums, const Spot& corner,
                                           int first_filter) {
  const Image& y = job.y.image;
  const Box& tile = job.halo.tile;
  if (job.y.is_plain && y.is_packed && store_plainly<T>(job, sums, corner, first_filter)) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.count() * kPixelPacks; i += kThreads) {
    // Neighbouring threads follow the output's grain. Each has the packs that it had above.
    int pixel = i / kPixelPacks, pack = i % kPixelPacks;
    if (!y.is_packed) pack = tile.size.divmod(pixel, i);
    const Spot spot = corner + tile.at(pixel);
    const int filter = first_filter + pack * kPackChannels;
    uint4 v = *reinterpret_cast<const uint4*>(sums + pixel * kPitch + pack * kPackBytes);
    if (!y.has(spot) || filter >= y.channels) continue;
    if (has_nan<T>(largest<T>(v))) {
#pragma unroll 1
      for (int pair = 0; pair < kPackChannels; pair += 2) {
        v = {v.y, v.z, v.w, exact_pair<T>(job, spot, filter + pair)};
      }
    }
    const int64_t offset = y.offset(spot, filter);
    finish_quad<T>(job.y, {v.x, v.y}, offset, y.channel_stride, 4);
    finish_quad<T>(job.y, {v.z, v.w}, offset + 4 * int64_t{y.channel_stride}, y.channel_stride, 4);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    groups_image_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char memory[];
  const GroupsHalo& halo = job.halo;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, band = warp % kBands;
  const int first_filter = job.tiles.slab() * kSlab;
  const auto load = [&](int tile) {
    load_tile<kPixelPacks>(memory + halo.start(), job.x, halo.box,
                           first_read(job.g, job.tiles.corner(tile)), first_filter, kSlab,
                           job.spread, halo.row_gap);
  };
  await_prior_kernels();
  int tile = job.tiles.worker();
  load(tile);

  // The product's rows are filters, so each lane has two neighbours for each pixel.
  const int own_filter = band * kBand + lane / 4 * 2;
  const int pairs = job.width / 2, log_pairs = __ffs(pairs) - 1, tap_words = kSlab * pairs;
  // The slab's weights, by filter, pair of channels and tap, and then a zero for each tap.
  auto* table = reinterpret_cast<uint32_t*>(memory + halo.bytes());
  const auto place = [&](int filter) { return (filter % 2 * kSlab + filter) / 2 * pairs; };
  for (int i = threadIdx.x; i < tap_words; i += kThreads) {
    const int filter = i >> log_pairs, pair = i & (pairs - 1);
    const uint16_t* first = job.weights_of(first_filter + filter) + 2 * pair * job.strides.channel;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      table[(place(filter) + pair) * kTaps + tap] =
          load_pair(first + job.tap_offset(tap), job.strides.channel,
                    first_filter + filter < job.g.filters ? 2 : 0);
    }
  }
  if (threadIdx.x < kTaps) table[tap_words * kTaps + threadIdx.x] = 0;
  auto* places = reinterpret_cast<uint32_t*>(memory + halo.places());
  for (int pixel = threadIdx.x; pixel < halo.strips * kStrip; pixel += kThreads) {
    places[pixel] = halo.offset(halo.tile.at(min(pixel, halo.tile.count() - 1)));
  }
  const float low_bias = job.y.bias<T>(first_filter + own_filter);
  const float high_bias = job.y.bias<T>(first_filter + own_filter + 1);

  const Line line = line_of<false>(lane);
  const uint32_t x_line =
      sm80::shared_address(memory) + halo.start() + 2 * band * kBand + line.bytes;
  char* own_sums = memory + lane % 4 * 2 * kPitch + 2 * own_filter;
  while (tile < job.tiles.all.count()) {
    await_tiles();
    // Read again for each tile, which leaves their registers to the loads and stores.
    Fragment weights[kTaps];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = i / 2 * 4 + lane % 4;
      const int own = place(own_filter + i % 2) + (pair & (pairs - 1));
      const uint32_t* first = table + ((lane / 4 ^ pair) < pairs ? own : tap_words) * kTaps;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) weights[tap].words[i] = first[tap];
    }
#pragma unroll 1
    for (int strip = warp / kBands; strip < halo.strips; strip += kTeams) {
      const uint32_t first = x_line + places[strip * kStrip + line.pixel];
      float sums[2][4] = {{low_bias, low_bias, high_bias, high_bias},
                          {low_bias, low_bias, high_bias, high_bias}};
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const Fragment x = sm80::load_matrices<false>(first + halo.taps[tap]);
        sm80::multiply_add<T>(sums[0], weights[tap], x.words[0], x.words[1]);
        sm80::multiply_add<T>(sums[1], weights[tap], x.words[2], x.words[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<uint32_t*>(own_sums + (strip * kStrip + i / 2 * 8 + i % 2) * kPitch) =
            pack_pair<T>(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
      }
    }
    __syncthreads();
    const Spot corner = job.tiles.corner(tile);
    tile += job.tiles.tiling.workers;
    if (tile < job.tiles.all.count()) load(tile);
    store_tile<T>(job, memory, corner, first_filter);
  }
}

void convolve(const Context& context, const ImageParams& params, const Geometry& g, const Image& x,
              const Image& y, Spread spread, int64_t first_weight, const WeightStrides& strides) {
  const Layer& layer = params.layer;
  const int width = g.channels / g.groups;
  const Job job{g,
                x,
                spread,
                static_cast<const uint16_t*>(params.weight) + first_weight,
                strides,
                width * layer.weight_strides.filter,
                width,
                {y, params.fusion},
                {layer.tiling, g.batch, y.height, y.width},
                {g, layer.tiling}};
  const int bytes = job.halo.bytes() + kTaps * (2 * kSlab * width + 4);
  dispatch_half(layer.dtype, [&]<class T>() {
    launch<groups_image_kernel<T>>(context, job.tiles.launch_shape(bytes), job);
  });
}

}  // namespace

void groups_forward(const Context& context, const ImageParams& params) {
  const Layer& layer = params.layer;
  convolve(context, params, layer.geometry, x_image(params.source, layer),
           y_image(params.target, layer), {}, 0, layer.weight_strides);
}

void groups_input_gradient(const Context& context, const ImageParams& params) {
  const Layer& layer = params.layer;
  const WeightStrides& w = layer.weight_strides;
  Geometry g = layer.geometry;
  require(g.stride_h <= 2 && g.stride_w <= 2, "strides of 1 or 2");
  const Spread spread{g.stride_h - 1, g.stride_w - 1};
  g.stride_h = g.stride_w = 1;
  g.pad_h = (kSide - 1) * g.dilation_h - g.pad_h;
  g.pad_w = (kSide - 1) * g.dilation_w - g.pad_w;
  convolve(context, params, g, y_image(params.source, layer), x_image(params.target, layer), spread,
           (kSide - 1) * (w.row + w.column), {w.channel, w.filter, -w.row, -w.column});
}

}  // namespace hpc::conv::narrow
