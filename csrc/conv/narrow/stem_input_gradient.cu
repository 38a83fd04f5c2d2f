// A warp makes part of one row of x. Products sum over the filters and the kernel's rows, and give
// each of 32 pixels of y a term for every column and channel of the kernel. Each pixel of x then
// adds up the terms that fall on it. There is no dilation.
//
// Tiles are counted in cells: stride x stride pixels of the padded x, one for each pixel of y.
#include "conv/narrow/stem_halo.cuh"

namespace hpc::conv::narrow {
namespace {

constexpr int kColumns = 32, kDepth = 32;
// A warp makes this many terms at once, and lays them out so that its lanes hit all banks.
constexpr int kTerms = 24, kTermFloats = kColumns + 4;

struct Job {
  Geometry g;
  Image x, y;
  const uint16_t* weight;
  WeightStrides strides;
  Tiles tiles;
  Box halo;
  Spot first_cell, reach;  // The first that holds some of x; how far the halo starts before a tile.
  int filters;             // Padded.
  Box weights;             // By the kernel's row, term and pair of filters.
  FastDivmod channels, stride_w, rows;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    stem_input_gradient_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) char memory[];
  const Geometry& g = job.g;
  const Tiling& tiling = job.tiles.tiling;
  const int warp = warp_index(), lane = threadIdx.x % kWarpSize;
  const int pitch = pitch_of(job.filters), all_terms = job.weights.rows.divisor;
  char* weights = memory + job.halo.count() * pitch;
  float* terms = reinterpret_cast<float*>(weights + g.kernel_h * all_terms * pitch) +
                 warp * all_terms * kTermFloats;
  const Line line = line_of<true>(lane);
  const uint32_t y_line = sm80::shared_address(memory) + line.pixel * pitch + line.bytes;
  const uint32_t weight_line =
      sm80::shared_address(weights) + lane % 8 * pitch + lane / 8 * kPackBytes;
  await_prior_kernels();
#pragma unroll 8
  for (int i = threadIdx.x; i < job.weights.count(); i += kThreads) {
    const auto [row, term, pair] = job.weights.at(i);
    int c;
    const int column = job.channels.divmod(c, term);
    const WeightStrides& strides = job.strides;
    const uint16_t* first = job.weight + 2 * pair * strides.filter + c * strides.channel +
                            row * strides.row + column * strides.column;
    reinterpret_cast<uint32_t*>(weights + (row * all_terms + term) * pitch)[pair] =
        load_pair(first, strides.filter, column < g.kernel_w ? g.filters - 2 * pair : 0);
  }

  for (int tile = job.tiles.worker(); tile < job.tiles.all.count(); tile += tiling.workers) {
    const Spot corner = first_read(g, job.tiles.corner(tile) + job.first_cell);
    const Spot to_halo = job.first_cell + Spot{0, -job.reach.row, -job.reach.column};
    load_tile<4>(memory, job.y, job.halo, job.tiles.corner(tile) + to_halo, 0, job.filters);
    await_tiles();
    // Rows of one phase cost the same, so the warps take them together.
    for (int index = warp; index < tiling.rows * g.stride_h; index += kWarps) {
      int cell_row;
      const int phase = job.rows.divmod(cell_row, index);
      const int row = cell_row * g.stride_h + phase;
      if (static_cast<unsigned>(corner.row + row) >= g.height) continue;
      for (int first_term = 0; first_term < all_terms; first_term += kTerms) {
        float sums[2][kTerms / 8][4] = {};
        uint32_t y_row = y_line + (cell_row + job.reach.row) * kColumns * pitch;
        for (int r = phase; r < g.kernel_h; r += g.stride_h, y_row -= kColumns * pitch) {
          const uint32_t weight_row = weight_line + (r * all_terms + first_term) * pitch;
#pragma unroll 1
          for (int bytes = 0; bytes < 2 * job.filters; bytes += 2 * kDepth) {
            Fragment y[2][2], w[kTerms / 8];
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              y[i / 2][i % 2] =
                  sm80::load_matrices<false>(y_row + bytes + i % 2 * 16 * pitch + i / 2 * kDepth);
            }
#pragma unroll
            for (int n = 0; n < kTerms / 8; ++n) {
              w[n] = sm80::load_matrices<false>(weight_row + bytes + n * 8 * pitch);
            }
#pragma unroll
            for (int i = 0; i < 4 * kTerms / 8; ++i) {
              const int m = i % 2, n = i / 2 % (kTerms / 8), k = i / (2 * kTerms / 8);
              sm80::multiply_add<T>(sums[m][n], y[k][m], w[n].words[2 * k], w[n].words[2 * k + 1]);
            }
          }
        }
        float* own = terms + (first_term + lane % 4 * 2) * kTermFloats + lane / 4;
#pragma unroll
        for (int i = 0; i < kTerms; ++i) {
          const int m = i / 4 % 2, n = i / 8;
          own[(n * 8 + i % 2) * kTermFloats + m * 16 + i / 2 % 2 * 8] = sums[m][n][i % 4];
        }
      }
      __syncwarp();
      for (int column = lane; column < tiling.columns * g.stride_w; column += kWarpSize) {
        const Spot spot = corner + Spot{0, row, column};
        if (static_cast<unsigned>(spot.column) >= g.width) continue;
        int s;
        const int cell_column = job.stride_w.divmod(s, column) + job.reach.column;
        const float* term = terms + s * g.channels * kTermFloats + cell_column;
        float totals[kStemChannels] = {};
#pragma unroll 1
        for (; s < g.kernel_w; s += g.stride_w, term += g.stride_w * g.channels * kTermFloats - 1) {
#pragma unroll
          for (int c = 0; c < kStemChannels; ++c) {
            if (c < g.channels) totals[c] += term[c * kTermFloats];
          }
        }
        uint16_t* target = job.x.data + job.x.offset(spot);
#pragma unroll
        for (int c = 0; c < kStemChannels; ++c) {
          sm80::store_if(c < g.channels, target + int64_t{c} * job.x.channel_stride,
                         bits_as<uint16_t>(static_cast<T>(totals[c])));
        }
      }
      __syncwarp();
    }
    __syncthreads();
  }
}

}  // namespace

void stem_input_gradient(const Context& context, const ImageParams& params) {
  const Layer& layer = params.layer;
  const Geometry& g = layer.geometry;
  const Tiling& t = layer.tiling;
  const Spot first{0, g.pad_h / g.stride_h, g.pad_w / g.stride_w};
  const Spot reach{0, (g.kernel_h - 1) / g.stride_h, (g.kernel_w - 1) / g.stride_w};
  require(t.columns + reach.column == kColumns, "a halo of 32 columns");
  const int filters = ceil_div(g.filters, kDepth) * kDepth;
  const int terms = ceil_div(g.kernel_w * g.channels, kTerms) * kTerms;
  const Job job{g,
                x_image(params.target, layer),
                y_image(params.source, layer),
                static_cast<const uint16_t*>(params.weight),
                layer.weight_strides,
                {t, g.batch, ceil_div(g.pad_h + g.height, g.stride_h) - first.row,
                 ceil_div(g.pad_w + g.width, g.stride_w) - first.column},
                {1, t.rows + reach.row, kColumns},
                first,
                reach,
                filters,
                {g.kernel_h, terms, filters / 2},
                g.channels,
                g.stride_w,
                t.rows};
  const int bytes = (job.halo.count() + g.kernel_h * terms) * pitch_of(filters) +
                    4 * kWarps * terms * kTermFloats;
  dispatch_half(layer.dtype, [&]<class T>() {
    launch<stem_input_gradient_kernel<T>>(context, job.tiles.launch_shape(bytes), job);
  });
}

}  // namespace hpc::conv::narrow
