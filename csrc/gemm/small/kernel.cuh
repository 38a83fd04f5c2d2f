// The kernel around any kind of tile. It has no pipeline: a multiprocessor holds many blocks, and
// some load while the others multiply.
#pragma once

#include "core/launch.cuh"
#include "gemm/small/share.cuh"

namespace hpc::small {

constexpr int kMostThreads = 256;

// Given a plain condition, the compiler would branch around the rounding too.
template <class Value>
__device__ __forceinline__ void store_if(bool wanted, int place, const Value& value) {
#define HPC_STORE(type, values, ...)                                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared." type " [%1], " values \
               "; }" ::"r"(int{wanted}),                                                   \
               "r"(place), __VA_ARGS__                                                     \
               : "memory")
  if constexpr (sizeof(Value) == 2) {
    HPC_STORE("b16", "%2", "h"(bits_as<uint16_t>(value)));
  } else if constexpr (sizeof(Value) == 4) {
    HPC_STORE("b32", "%2", "r"(bits_as<uint32_t>(value)));
  } else if constexpr (sizeof(Value) == 8) {
    const auto [x, y] = bits_as<uint2>(value);
    HPC_STORE("v2.b32", "{%2, %3}", "r"(x), "r"(y));
  } else {
    const auto [x, y, z, w] = bits_as<uint4>(value);
    HPC_STORE("v4.b32", "{%2, %3, %4, %5}", "r"(x), "r"(y), "r"(z), "r"(w));
  }
#undef HPC_STORE
}

// The rows, or the columns, of a thread's sums: first, first + step, and so on.
struct Spread {
  int first, step;

  __device__ __forceinline__ int operator[](int index) const { return first + index * step; }
};

// A thread's sums. Its columns come in runs of kRun, which lie kRunStep apart.
template <int kRows, int kColumns, int kRun, int kRunStep = 0>
struct Sums {
  float values[kRows][kColumns] = {};
  Spread rows, columns;

  template <class Out>
  __device__ __forceinline__ void finish(const Params& params, const Share& share, int matrix) {
    if (__builtin_expect(params.alpha != 1 || params.bias.data || params.residual.data, false)) {
      each([&](int i, int j) { values[i][j] *= params.alpha; });
      if (params.bias.data) add<Out>(share.view(params.bias, matrix), 1.f);
      if (params.residual.data) add<Out>(share.view(params.residual, matrix), params.beta);
    }
    const Shares& shares = params.shares;
    const View out = share.out_view(shares, matrix);
    if (kRun > 1 && shares.packed_out) return write<Out, kRun>(out, shares);
    write<Out, 1>(out, shares);
  }

 private:
  // From the thread's first column.
  __device__ __forceinline__ int distance(int j) const {
    return j % kRun * columns.step + j / kRun * kRunStep;
  }

  template <class Body>
  static __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) body(i / kColumns, i % kColumns);
  }

  template <class Out>
  __device__ __forceinline__ void add(const View& addend, float scale) {
    each([&](int i, int j) {
      const int place = addend.at(rows[i], columns.first) + distance(j) * addend.column_pitch;
      values[i][j] = fmaf(static_cast<float>(*in_shared<Out>(place)), scale, values[i][j]);
    });
  }

  template <class Out, int kWidth>
  __device__ __forceinline__ void write(const View& out, const Shares& shares) const {
    const int corner = out.at(rows.first, 0) + columns.first * sizeof(Out);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int line = corner + i * rows.step * out.row_pitch;
      const int columns_left = rows[i] < shares.rows ? shares.n - columns.first : 0;
#pragma unroll
      for (int j = 0; j < kColumns; j += kWidth) {
        const auto pack = Pack<Out, kWidth>::from([&](int next) { return values[i][j + next]; });
        store_if(distance(j) < columns_left, line + distance(j) * sizeof(Out), pack);
      }
    }
  }
};

// A `Multiplier` is kThreads threads that make one tile's `Sums` from factors of type `Element`.
template <class Multiplier>
__global__ void __launch_bounds__(kMostThreads, Multiplier::kLeastBlocks)
    multiply_shares(const __grid_constant__ Params params) {
  using T = Multiplier::Element;
  const Shares& shares = params.shares;
  const Share share(params);
  Copies x = share.copies(params.x, threadIdx.x), weight = share.copies(params.weight, threadIdx.x);
  // Unconditional, this wait would be moved ahead of the arithmetic above, which it is to hide.
  if (x.reach > 0 || weight.reach > 0) await_prior_kernels(false);
  x.start(params.x.staging);
  weight.start(params.weight.staging);
  await_prior_kernels();
  if (__builtin_expect(shares.long_passes || params.bias.data || params.residual.data, false)) {
    const auto copy_from = [&](int first, const Operand& operand) {
#pragma unroll 1
      for (int i = first + threadIdx.x; i < operand.staging.pass_chunks; i += blockDim.x) {
        share.copies(operand, i).start(operand.staging);
      }
    };
    copy_from(blockDim.x, params.x);
    copy_from(blockDim.x, params.weight);
    copy_from(0, params.bias);
    copy_from(0, params.residual);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();

  const int tiles = shares.matrices * shares.tiles_m.value * shares.tiles_n.value;
#pragma unroll 1
  for (int first = 0; first < tiles; first += blockDim.x / Multiplier::kThreads) {
    // Spare threads repeat the last tile: without a branch, loops stay in uniform registers.
    const int tile = min(first + static_cast<int>(threadIdx.x / Multiplier::kThreads), tiles - 1);
    const auto [strip, tile_n] = divide(tile, shares.tiles_n);
    const auto [matrix, tile_m] = divide(strip, shares.tiles_m);
    typename Multiplier::Result sums;
    Multiplier::multiply(sums, shares, share.view(params.x, matrix),
                         share.view(params.weight, matrix), tile_m, tile_n);
    if (shares.in_place) __syncthreads();
    if (sizeof(T) == 4 || __builtin_expect(shares.out_dtype == DType::kFp32, false)) {
      sums.template finish<float>(params, share, matrix);
    } else {
      sums.template finish<T>(params, share, matrix);
    }
  }
  __syncthreads();
  share.store(shares.results);
}

template <class Multiplier>
void launch_shares(const Context& context, const Params& params) {
  const Shares& shares = params.shares;
  const int64_t groups = (int64_t{shares.batch} + shares.matrices - 1) / shares.matrices;
  launch<multiply_shares<Multiplier>>(
      context, {groups * shares.parts, shares.threads, shares.shared_bytes}, params);
}

}  // namespace hpc::small
