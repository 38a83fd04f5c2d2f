// A tile's product with a vector. The block first makes all the products, and each thread then sums
// its own run of the path.
#pragma once

#include "sparse/unstructured/tile.cuh"

namespace hpc::sparse {

constexpr int kVectorThreads = 2 * kCutSteps;

template <class T>
__device__ __forceinline__ void multiply_entries(const BalancedParams& params, const Tile& tile,
                                                 float* products) {
  const T* vector = params.dense.row<T>(0);
#pragma unroll 1
  for (int first = 0; first < tile.entries; first += kOwnEntries * kVectorThreads) {
    const OwnEntries<T, kVectorThreads> own(params, tile, first);
    T factors[kOwnEntries] = {};
    own.for_each([&](int i) { factors[i] = vector[own.column(i)]; });
    own.for_each([&](int i) {
      products[first + i * kVectorThreads + threadIdx.x] = own.value(i) * float(factors[i]);
    });
  }
}

// Scattered columns are bound by L2. In sorted order, neighbouring lanes may share a line of it.
template <class T>
__device__ __forceinline__ void multiply_sorted_entries(const BalancedParams& params,
                                                        const Tile& tile, float* products) {
  const T* vector = params.dense.row<T>(0);
  const auto for_each_batch = [&](auto visit) {
#pragma unroll 1
    for (int first = threadIdx.x; first < tile.entries; first += kOwnEntries * kVectorThreads) {
      visit(first, [left = tile.entries - first](auto each) {
#pragma unroll
        for (int i = 0; i < kOwnEntries; ++i) {
          if (i * kVectorThreads < left) each(i, i * kVectorThreads);
        }
      });
    }
  };
  for_each_batch([&](int first, auto for_each) {
    const int* own_columns = params.sorted.columns + tile.first_entry + first;
    const uint16_t* own_places = params.sorted.places + tile.first_entry + first;
    int columns[kOwnEntries] = {}, places[kOwnEntries] = {};
    T factors[kOwnEntries] = {};
    for_each([&](int i, int at) { columns[i] = __ldcs(own_columns + at); });
    for_each([&](int i, int at) { places[i] = __ldcs(own_places + at); });
    for_each(
        [&](int i, int) { factors[i] = vector[at_most(columns[i], params.pattern.width - 1)]; });
    for_each([&](int i, int) { products[at_most(places[i], tile.entries - 1)] = factors[i]; });
  });
  __syncthreads();
  for_each_batch([&](int first, auto for_each) {
    const T* own_values = static_cast<const T*>(params.values) + tile.first_entry + first;
    T values[kOwnEntries] = {};
    for_each([&](int i, int at) { values[i] = __ldcs(own_values + at); });
    for_each([&](int i, int at) { products[first + at] *= float(values[i]); });
  });
}

template <class T>
__global__ void __launch_bounds__(kVectorThreads, 3)
    multiply_vector_kernel(const __grid_constant__ BalancedParams params) {
  extern __shared__ float products[];
  await_prior_kernels();
  const Tile tile = open_tile(params, blockIdx.x);
  // Asks for the rows' ends now, so that they have come when the products are made.
  if (const int row = threadIdx.x * 8; row < tile.rows)
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(address_of(params.pattern.starts, tile.first_row + row)));
  params.sorted.columns ? multiply_sorted_entries<T>(params, tile, products)
                        : multiply_entries<T>(params, tile, products);
  const RowEnds ends(params.pattern, tile, reinterpret_cast<int*>(products + tile.entries));
  __syncthreads();

  const int steps = tile.entries + tile.rows, run = params.tile_cuts * kCutSteps / kVectorThreads;
  const int step = min(int(threadIdx.x) * run, steps), first_row = ends.before(step, 0, step);
  T* out = static_cast<T*>(params.out) + tile.first_row;
  int row = first_row, entry = step - first_row;
  float sum[1] = {}, first_sum;
  const auto row_end = [&] { return row < tile.rows ? ends[row] : INT_MAX; };
#pragma unroll 2
  for (int left = min(run, steps - step), end = row_end(); left > 0; --left) {
    if (entry < end) {
      sum[0] += products[entry++];
    } else {
      row == first_row ? void(first_sum = sum[0]) : void(out[row] = T(sum[0]));
      sum[0] = 0.0f, ++row, end = row_end();
    }
  }
  close_tile<kVectorThreads>(&first_sum, sum, first_row, row, 1, 1, out,
                             params.edges + 2 * blockIdx.x, true);
}

}  // namespace hpc::sparse
