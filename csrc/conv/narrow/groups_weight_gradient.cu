// For each tap, a warp sums all of its band's filters by all of its channels, and keeps the blocks
// on the diagonal.
#include "conv/narrow/groups_halo.cuh"

namespace hpc::conv::narrow {
namespace {

struct Job {
  Geometry g;
  Image x, y;
  Tiles tiles;
  GroupsHalo halo;
  int width;        // Of a group.
  float* partials;  // A worker's part is [filters, taps, width], and then the bias.
  int bias_start, part_floats;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    groups_weight_gradient_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char memory[];
  const GroupsHalo& halo = job.halo;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, band = warp % kBands;
  const int first_filter = job.tiles.slab() * kSlab;
  const uint32_t base = sm80::shared_address(memory), zeros = base + halo.zeros();
  const Line x_line = line_of<true>(lane), y_line = line_of<false>(lane);
  const uint32_t x_band = 2 * band * kBand + x_line.bytes;
  auto* places = reinterpret_cast<uint32_t*>(memory + halo.places());
  const uint32_t y_first = base + y_line.pixel * kPitch + 2 * band * kBand + y_line.bytes;
  // No load reaches the end of the last strip.
  for (int i = halo.tile.count() * kPitch + 4 * threadIdx.x; i < halo.start(); i += 4 * kThreads) {
    *reinterpret_cast<uint32_t*>(memory + i) = 0;
  }
  if (threadIdx.x == 0) *reinterpret_cast<uint4*>(memory + halo.zeros()) = {};
  await_prior_kernels();

  float sums[kTaps][2][4] = {}, bias_sums[4] = {};
  for (int tile = job.tiles.worker(); tile < job.tiles.all.count();
       tile += job.tiles.tiling.workers) {
    const Spot corner = job.tiles.corner(tile);
    load_tile<kPixelPacks>(memory, job.y, halo.tile, corner, first_filter, kSlab);
    load_tile<kPixelPacks>(memory + halo.start(), job.x, halo.box, first_read(job.g, corner),
                           first_filter, kSlab, {}, halo.row_gap);
    for (int pixel = threadIdx.x; pixel < halo.strips * kStrip; pixel += kThreads) {
      const Spot spot = halo.tile.at(pixel);
      const bool exists = (pixel < halo.tile.count()) & job.y.has(corner + spot);
      places[pixel] = exists ? base + halo.start() + halo.offset(spot) : zeros;
    }
    await_tiles();
#pragma unroll 1
    for (int strip = warp / kBands; strip < halo.strips; strip += kTeams) {
      const uint32_t first = places[strip * kStrip + x_line.pixel] + x_band;
      const Fragment y = sm80::load_matrices<true>(y_first + strip * kStrip * kPitch);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const Fragment x = sm80::load_matrices<true>(min(first + halo.taps[tap], zeros));
        sm80::multiply_add<T>(sums[tap][0], y, x.words[0], x.words[1]);
        sm80::multiply_add<T>(sums[tap][1], y, x.words[2], x.words[3]);
      }
      sm80::multiply_add<T>(bias_sums, y, kOnes<T>, kOnes<T>);
    }
    __syncthreads();
  }

  // The teams add up in shared memory, one after the other.
  const int filter_floats = kTaps * job.width;
  auto* totals = reinterpret_cast<float*>(memory);
  float* bias_totals = totals + kSlab * filter_floats;
#pragma unroll
  for (int team = 0; team < kTeams; ++team) {
    const auto add = [&](float& total, float sum) { total = team ? total + sum : sum; };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (warp / kBands != team) continue;
      if (column == 0) add(bias_totals[band * kBand + row], bias_sums[i % 4]);
      if ((row ^ column) >= job.width) continue;
      float* first = totals + (band * kBand + row) * filter_floats + (column & (job.width - 1));
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) add(first[tap * job.width], sums[tap][i / 4][i % 4]);
    }
    __syncthreads();
  }
  float* part = job.partials + int64_t{job.tiles.worker()} * job.part_floats;
  const int filters = min(kSlab, job.g.filters - first_filter);
  for (int i = 4 * threadIdx.x; i < filters * filter_floats; i += 4 * kThreads) {
    Pack<float, 4>::load(totals + i).store(part + first_filter * filter_floats + i);
  }
  if (job.part_floats > job.bias_start && threadIdx.x < filters) {
    part[job.bias_start + first_filter + threadIdx.x] = bias_totals[threadIdx.x];
  }
}

}  // namespace

void groups_weight_gradient(const Context& context, const WeightParams& params) {
  const Layer& layer = params.layer;
  const Geometry& g = layer.geometry;
  const Job job{g,
                x_image(params.x, layer),
                y_image(params.y, layer),
                {layer.tiling, g.batch, g.out_height, g.out_width},
                {g, layer.tiling},
                g.channels / g.groups,
                params.partials,
                params.sum.elements,
                params.sum.elements + params.sum.bias_elements};
  const int bytes = std::max(job.halo.bytes(), 4 * kSlab * (kTaps * job.width + 1));
  dispatch_half(layer.dtype, [&]<class T>() {
    launch<groups_weight_gradient_kernel<T>>(context, job.tiles.launch_shape(bytes), job);
  });
}

}  // namespace hpc::conv::narrow
