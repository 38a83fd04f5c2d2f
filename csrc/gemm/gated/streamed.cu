// A block multiplies 16 rows of weights, which are 8 gates and their ups if there is a gate, by up
// to 8 rows of one group. Its warps take turns along K, and read straight to registers: tensor
// cores sum over K in any order, so each lane takes whole packs.
#include "core/launch.cuh"
#include "device/activation.cuh"
#include "gemm/gated/streamed.h"
#include "tile/group_walk.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc {
namespace {

constexpr int kLines = 8, kLineLanes = kWarpSize / kLines;
constexpr int kMostWarps = 16;
constexpr int kLoads = 4;  // From each line in one turn.

__host__ __device__ bool is_gated(const StreamedParams& params) {
  return params.output.activation != Activation::kNone;
}

__host__ __device__ int tile_columns(const StreamedParams& params) {
  return is_gated(params) ? kLines : 2 * kLines;
}

template <class T>
__device__ __forceinline__ Pack<T> read_once(const T* address, bool exists) {
  Pack<T> pack{};
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(pack.words[0]), "+r"(pack.words[1]), "+r"(pack.words[2]), "+r"(pack.words[3])
      : "l"(address), "r"(int{exists}), "l"(policy));
  return pack;
}

__device__ __forceinline__ bool find_tile(const StreamedParams& params, Slice& slice) {
  const int columns = ceil_div<unsigned>(params.n, tile_columns(params));
  if (params.groups.offsets) {
    GroupWalk walk(params.groups, false);
    return find_slice<kLines>(walk, blockIdx.x, columns, 1, slice);
  }
  const unsigned slices = ceil_div<unsigned>(params.groups.total, kLines);
  const int start = blockIdx.x % slices * kLines;
  slice = {0, start, start, min(start + kLines, params.groups.total), int(blockIdx.x / slices)};
  return true;
}

// `first` is of the given column, and `second` of its up or else of the column 8 further on.
template <class T>
__device__ __forceinline__ void store_pair(const StreamedParams& params, int64_t row, int column,
                                           T first, T second) {
  const GatedOutput& output = params.output;
  const int64_t offset = row * params.n + column;
  T* out = static_cast<T*>(output.out) + offset;
  if (!is_gated(params)) {
    out[0] = first;
    if (column + kLines < params.n) out[kLines] = second;
    return;
  }
  with_activation(output.activation, [&]<Activation kKind>() {
    *out =
        static_cast<T>(activate<kKind, T>(static_cast<float>(first)) * static_cast<float>(second));
  });
  if (!output.gates) return;
  T* gate = static_cast<T*>(output.gates) + offset + (output.ups ? 0 : row * params.n);
  *gate = first;
  *(output.ups ? static_cast<T*>(output.ups) + offset : gate + params.n) = second;
}

template <class T>
__global__ void __maxnreg__(80) streamed_kernel(const __grid_constant__ StreamedParams params) {
  constexpr int kLoadDepth = kLineLanes * kPackSize<T>, kTurnDepth = kLoads * kLoadDepth;
  __shared__ float4 warp_sums[kMostWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int line = lane / kLineLanes;
  // Where only x is new, the first weights are fetched while the kernel before this one ends.
  if (!params.only_x_is_new) await_prior_kernels();
  Slice slice;
  if (!find_tile(params, slice)) return await_prior_kernels();

  const int column = slice.column * tile_columns(params) + line;
  const auto row_of = [&](const Matrices& matrices, int row) {
    const MatrixLayout& layout = matrices.layout;
    return static_cast<const T*>(matrices.data) + slice.group * layout.batch_stride +
           row * layout.stride;
  };
  const int further = is_gated(params) ? params.n : column + kLines < params.n ? kLines : 0;
  const T* firsts = row_of(params.weight, column);
  const T* seconds =
      params.up.data ? row_of(params.up, column) : row_of(params.weight, column + further);
  const int row = slice.start + line;
  const bool has_row = row < slice.end;
  const int64_t token = has_row && params.tokens ? params.tokens[row] : row;

  float sums[4] = {};
  int turn = warp * kTurnDepth;
#pragma unroll 1
  do {
    const int k = turn + lane % kLineLanes * kPackSize<T>;
    Pack<T> upper[kLoads], lower[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      upper[i] = read_once<T>(firsts + k + i * kLoadDepth, k + i * kLoadDepth < params.k);
      lower[i] = read_once<T>(seconds + k + i * kLoadDepth, k + i * kLoadDepth < params.k);
    }
    if (params.only_x_is_new && turn == warp * kTurnDepth) await_prior_kernels();
    const T* x = params.x.row<T>(token) + k;
    Pack<T> own[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (has_row && k + i * kLoadDepth < params.k) own[i] = Pack<T>::load(x + i * kLoadDepth);
    }
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      const int j = i % 2 * 2;
      const auto &a = upper[i / 2].words, &b = lower[i / 2].words, &c = own[i / 2].words;
      sm80::multiply_add<T>(sums, {a[j], b[j], a[j + 1], b[j + 1]}, c[j], c[j + 1]);
    }
    turn += params.warps * kTurnDepth;
  } while (turn < params.k);

  warp_sums[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (warp) return;
  for (int other = 1; other < params.warps; ++other) {
    const float4 terms = warp_sums[other][lane];
    sums[0] += terms.x, sums[1] += terms.y, sums[2] += terms.z, sums[3] += terms.w;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int out_row = slice.start + lane % kLineLanes * 2 + i;
    if (out_row >= slice.end) return;
    store_pair(params, out_row, column, static_cast<T>(sums[i]), static_cast<T>(sums[2 + i]));
  }
}

}  // namespace

void streamed_product(const Context& context, const StreamedParams& params) {
  require(params.warps <= kMostWarps, "at most 16 warps");
  // Each group may end in a slice of one row.
  const int64_t groups = std::min(params.groups.count, params.groups.total);
  const int64_t slices = groups + (params.groups.total - groups) / kLines;
  const LaunchShape shape{slices * ceil_div(params.n, tile_columns(params)),
                          params.warps * kWarpSize};
  dispatch_half(params.dtype,
                [&]<class T>() { launch<streamed_kernel<T>>(context, shape, params); });
}

}  // namespace hpc
