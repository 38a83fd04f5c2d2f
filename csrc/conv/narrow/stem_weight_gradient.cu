// A product's rows are filters, its columns eight taps of one channel, and its depth a strip of 16
// pixels. A warp keeps to one octet of taps. Warps that have the same one share out the strips.
#include "conv/narrow/stem_halo.cuh"

namespace hpc::conv::narrow {
namespace {

constexpr int kStrip = 16, kOctet = 8;

struct Job {
  Geometry g;
  Image x, y;
  Tiles tiles;
  StemHalo halo;
  Box box;            // Of a tile.
  int octets, teams;  // Of a block. Each team of `octets` warps writes a part of its own.
  int filter_slabs;
  float* partials;  // Each part is [filters, channels, taps], and then the bias.
  int bias_start, part_floats;
};

template <class T, int kFilters>
__global__ void __launch_bounds__(kThreads, 2)
    stem_weight_gradient_kernel(const __grid_constant__ Job job) {
  constexpr int kPitch = pitch_of(kFilters), kBlocks = kFilters / 16;
  extern __shared__ __align__(16) char memory[];
  const Geometry& g = job.g;
  const StemHalo& halo = job.halo;
  const Tiling& tiling = job.tiles.tiling;
  char* y_tile = memory + halo.bytes();
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize, team = warp / job.octets;
  const int first_filter = job.tiles.slab() % job.filter_slabs * kFilters;
  const int first_tap =
      (job.tiles.slab() / job.filter_slabs * job.octets + warp % job.octets) * kOctet;
  const int taps = g.kernel_h * g.kernel_w, tap = halo.tap_offset(g, first_tap + lane / 4);
  const bool works = team < job.teams && first_tap < taps;
  const bool sums_bias = first_tap == 0 && job.part_floats > job.bias_start;
  const Line line = line_of<false>(lane);
  const uint32_t y_line = sm80::shared_address(y_tile) + line.pixel * kPitch + line.bytes;
  halo.clear_zeros(memory);
  await_prior_kernels();

  float sums[kStemChannels][kBlocks][4] = {}, bias_sums[kBlocks][4] = {};
  for (int tile = job.tiles.worker(); tile < job.tiles.all.count(); tile += tiling.workers) {
    const Spot corner = job.tiles.corner(tile);
    load_tile<kFilters / kPackChannels>(y_tile, job.y, job.box, corner, first_filter, kFilters);
    halo.load<4>(memory, job.x, first_read(g, corner));
    await_tiles();
    const int rows = works ? min(tiling.rows, g.out_height - corner.row) : 0;
    const int columns = min(tiling.columns, g.out_width - corner.column);
    // Teams take turns at a column's first row, so that each has work in a tile of few rows.
    for (int column = 0, first_row = team; column < columns;
         column += kStrip, first_row = first_row ? first_row - 1 : job.teams - 1) {
      int places[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int own = column + lane % 4 * 2 + i / 2 * 8 + i % 2;
        places[i] =
            own < columns ? tap + halo.offset(first_row * g.stride_h, own * g.stride_w) : kNowhere;
      }
      uint32_t y_strip = y_line + (first_row * tiling.columns + column) * kPitch;
#pragma unroll 1
      for (int row = first_row; row < rows;
           row += job.teams, y_strip += job.teams * tiling.columns * kPitch) {
        uint2 pixels[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pixels[i] = halo.read(memory, places[i]);
          places[i] += halo.offset(job.teams * g.stride_h, 0);
        }
        Fragment y[kBlocks];
#pragma unroll
        for (int m = 0; m < kBlocks; ++m) {
          y[m] = sm80::load_matrices<true>(y_strip + m * 2 * kPackBytes);
        }
#pragma unroll
        for (int c = 0; c < kStemChannels; ++c) {
          if (c > 0 && c >= g.channels) break;
          const auto pair = [&](const uint2& a, const uint2& b) {
            return __byte_perm(c < 2 ? a.x : a.y, c < 2 ? b.x : b.y, c % 2 ? 0x7632 : 0x5410);
          };
          const uint32_t low = pair(pixels[0], pixels[1]), high = pair(pixels[2], pixels[3]);
#pragma unroll
          for (int m = 0; m < kBlocks; ++m) sm80::multiply_add<T>(sums[c][m], y[m], low, high);
        }
        if (sums_bias) {
#pragma unroll
          for (int m = 0; m < kBlocks; ++m)
            sm80::multiply_add<T>(bias_sums[m], y[m], kOnes<T>, kOnes<T>);
        }
      }
    }
    __syncthreads();
  }

  if (!works) return;
  float* part = job.partials + int64_t{job.tiles.worker() * job.teams + team} * job.part_floats;
#pragma unroll
  for (int i = 0; i < kBlocks * 4; ++i) {
    const int m = i / 4, filter = first_filter + i / 2 * 8 + lane / 4;
    const int own_tap = first_tap + lane % 4 * 2 + i % 2;
    if (filter >= g.filters || own_tap >= taps) continue;
#pragma unroll
    for (int c = 0; c < kStemChannels; ++c) {
      if (c < g.channels) part[(filter * g.channels + c) * taps + own_tap] = sums[c][m][i % 4];
    }
    if (sums_bias && own_tap == 0) part[job.bias_start + filter] = bias_sums[m][i % 4];
  }
}

}  // namespace

void stem_weight_gradient(const Context& context, const WeightParams& params) {
  const Layer& layer = params.layer;
  const Geometry& g = layer.geometry;
  const Tiling& t = layer.tiling;
  const int filters = g.filters > 32 ? 64 : 32, filter_slabs = ceil_div(g.filters, filters);
  const int octets = ceil_div(g.kernel_h * g.kernel_w, kOctet * (t.slabs / filter_slabs));
  const Job job{g,
                x_image(params.x, layer),
                y_image(params.y, layer),
                {t, g.batch, g.out_height, g.out_width},
                {g, t},
                {1, t.rows, t.columns},
                octets,
                kWarps / octets,
                filter_slabs,
                params.partials,
                params.sum.elements,
                params.sum.elements + params.sum.bias_elements};
  require(params.sum.parts == t.workers * job.teams, "a part for each team");
  const int bytes = job.halo.bytes() + job.box.count() * pitch_of(filters);
  dispatch_half(layer.dtype, [&]<class T>() {
    dispatch_value<32, 64>(filters, [&]<int kFilters>() {
      launch<stem_weight_gradient_kernel<T, kFilters>>(context, job.tiles.launch_shape(bytes), job);
    });
  });
}

}  // namespace hpc::conv::narrow
