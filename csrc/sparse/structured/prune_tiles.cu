// A thread takes a square of a group's side, and keeps half of each of its rows and columns: of
// all the ways to do so, the first with the greatest sum of magnitudes.
#include "core/launch.cuh"
#include "core/rows.h"
#include "sparse/structured/dense_run.cuh"

namespace hpc::sparse24 {
namespace {

constexpr int kThreads = 256;
// Stands for NaN and whatever is greater, so that sums stay finite.
constexpr float kGreatestMagnitude = 1e37f;

__device__ __forceinline__ float size_of(uint32_t magnitude, quant::Type type) {
  using enum quant::Type;
  const float size = type == kInt8   ? magnitude
                     : type == kFp16 ? __half2float(__ushort_as_half(magnitude))
                                     : __uint_as_float(magnitude << (type == kBf16 ? 16 : 0));
  return fminf(size, kGreatestMagnitude);
}

// Both give four bits for each row: the columns that it keeps.
__device__ __forceinline__ uint32_t best_mask(const float (&sizes)[2][2]) {
  return sizes[0][0] + sizes[1][1] >= sizes[0][1] + sizes[1][0] ? 0x21 : 0x12;
}

__device__ __forceinline__ uint32_t best_mask(const float (&sizes)[4][4]) {
  constexpr uint32_t kPairs = 0xca9653;
  const auto worth = [&](int row, uint32_t pair) {
    const int low = pair & 1 ? 0 : pair & 2 ? 1 : 2, high = pair & 8 ? 3 : pair & 4 ? 2 : 1;
    return sizes[row][low] + sizes[row][high];
  };
  float greatest = -1;
  uint32_t best = 0;
#pragma unroll
  for (int way = 0; way < 6 * 6 * 6; ++way) {
    const uint32_t a = kPairs >> way / 36 * 4 & 15, b = kPairs >> way / 6 % 6 * 4 & 15;
    const uint32_t c = kPairs >> way % 6 * 4 & 15, d = a ^ b ^ c;
    if ((a & b & c) || (a | b | c) != 15) continue;
    const float total = (worth(0, a) + worth(1, b)) + (worth(2, c) + worth(3, d));
    if (total > greatest) best = a | b << 4 | c << 8 | d << 12;
    greatest = fmaxf(greatest, total);
  }
  return best;
}

template <class Bits, int kSide>
__global__ void __launch_bounds__(kThreads)
    prune_tiles_kernel(const __grid_constant__ ConvertParams params, int across, int down) {
  const int64_t tile = int64_t{blockIdx.x} * kThreads + threadIdx.x, band = tile / across;
  const int column = tile % across * kSide, row = band % down * kSide, batch = band / down;
  await_prior_kernels();
  if (batch >= params.batch) return;
  DenseRun<Bits, kSide> lines[kSide];
  float sizes[kSide][kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) lines[i] = lines[i].load(params, batch, row + i, column);
#pragma unroll
  for (int i = 0; i < kSide * kSide; ++i) {
    sizes[i / kSide][i % kSide] = size_of(lines[i / kSide].magnitude(i % kSide), params.type);
  }
  const uint32_t mask = best_mask(sizes);
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      if (!(mask >> (4 * i + j) & 1)) lines[i].items[j] = 0;
    }
    lines[i].store(params, batch, row + i, column);
  }
}

}  // namespace

void prune_tiles(const Context& context, const ConvertParams& params) {
  dispatch_pattern(params, [&]<class Bits, int kSide>() {
    const int across = ceil_div(params.columns, kSide), down = ceil_div(params.rows, kSide);
    const int64_t blocks = ceil_div(int64_t{params.batch} * down * across, kThreads);
    launch<prune_tiles_kernel<Bits, kSide>>(context, {blocks, kThreads}, params, across, down);
  });
}

}  // namespace hpc::sparse24
