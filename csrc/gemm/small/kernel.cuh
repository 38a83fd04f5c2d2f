// The kernel around any kind of tile. It has no pipeline: a multiprocessor holds many blocks, and
// some load while the others multiply.
#pragma once

#include "core/launch.cuh"
#include "gemm/small/share.cuh"

namespace hpc::small {

constexpr int kMostThreads = 256;

// The rows, or the columns, of a thread's sums: first, first + step, and so on.
struct Spread {
  int first, step;

  __device__ __forceinline__ int operator[](int index) const { return first + index * step; }
};

// A thread's sums. Its columns come in runs of kRun, which lie `run_step` apart.
template <int kRows, int kColumns, int kRun>
struct Sums {
  float values[kRows][kColumns] = {};
  Spread rows, columns;
  int run_step = 0;

  __device__ __forceinline__ int column(int j) const {
    return columns[j % kRun] + j / kRun * run_step;
  }

  template <class Out>
  __device__ __forceinline__ void finish(const Params& params, const Share& share, int matrix) {
    each([&](int i, int j) { values[i][j] *= params.alpha; });
    if (params.bias.data) add<Out>(share.view(params.bias, matrix), 1.f);
    if (params.residual.data) add<Out>(share.view(params.residual, matrix), params.beta);
    const Shares& shares = params.shares;
    View out = share.out_view(shares, matrix);
    out.column_pitch = sizeof(Out);
    if (kRun > 1 && shares.packed_out) return write<Out, kRun>(out, shares);
    write<Out, 1>(out, shares);
  }

 private:
  template <int kStep = 1, class Body>
  static __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; j += kStep) body(i, j);
    }
  }

  template <class Out>
  __device__ __forceinline__ void add(const View& addend, float scale) {
    each([&](int i, int j) {
      const float value = static_cast<float>(*in_shared<Out>(addend.at(rows[i], column(j))));
      values[i][j] = fmaf(value, scale, values[i][j]);
    });
  }

  template <class Out, int kWidth>
  __device__ __forceinline__ void write(const View& out, const Shares& shares) const {
    each<kWidth>([&](int i, int j) {
      const auto pack = Pack<Out, kWidth>::from([&](int next) { return values[i][j + next]; });
      Out* const place = in_shared<Out>(out.at(rows[i], column(j)));
      if (rows[i] < shares.rows && column(j) < shares.n) pack.store(place);
    });
  }
};

// A `Multiplier` is kThreads threads that make one tile's `Sums` from factors of type `Element`.
template <class Multiplier>
__global__ void __launch_bounds__(kMostThreads, Multiplier::kLeastBlocks)
    multiply_shares(const __grid_constant__ Params params) {
  using T = Multiplier::Element;
  const Shares& shares = params.shares;
  const Share share(params);
  await_prior_kernels();
  share.start_loading(params.x, shares.through_l1);
  share.start_loading(params.weight, shares.through_l1);
  if (params.bias.data) share.start_loading(params.bias, shares.through_l1);
  if (params.residual.data) share.start_loading(params.residual, shares.through_l1);
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  const int tiles = shares.matrices * shares.tiles_m.value * shares.tiles_n.value;
#pragma unroll 1
  for (int first = 0; first < tiles; first += blockDim.x / Multiplier::kThreads) {
    const int tile = first + threadIdx.x / Multiplier::kThreads;
    const auto [strip, tile_n] = divide(tile, shares.tiles_n);
    const auto [matrix, tile_m] = divide(strip, shares.tiles_m);
    typename Multiplier::Result sums;
    if (tile < tiles) {
      Multiplier::multiply(sums, shares, share.view(params.x, matrix),
                           share.view(params.weight, matrix), tile_m, tile_n);
    }
    if (shares.in_place) __syncthreads();
    if (tile >= tiles) continue;
    if (sizeof(T) == 4 || shares.out_dtype == DType::kFp32) {
      sums.template finish<float>(params, share, matrix);
    } else {
      sums.template finish<T>(params, share, matrix);
    }
  }
  __syncthreads();
  share.store(shares);
}

template <class Multiplier>
void launch_shares(const Context& context, const Params& params) {
  const Shares& shares = params.shares;
  const int64_t groups = (int64_t{shares.batch} + shares.matrices - 1) / shares.matrices;
  launch<multiply_shares<Multiplier>>(
      context, {groups * shares.parts, shares.threads, shares.shared_bytes}, params);
}

}  // namespace hpc::small
