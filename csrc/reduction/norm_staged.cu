// Forward for short rows of odd widths, which in registers would waste lanes and be written two
// bytes at a time. A block moves its rows as one flat run, and each thread walks along one of them
// in shared memory.
#include "device/row_share.cuh"
#include "reduction/moments.cuh"
#include "reduction/norm.h"

namespace hpc {
namespace {

constexpr int kMaxThreads = 128;
constexpr int kBatch = 8;

// Calls `visit(column, values)` along a row, for batches of columns and then for single ones.
template <class T, class Visit>
__device__ __forceinline__ void walk(const T* row, int width, Visit visit) {
  int column = 0;
#pragma unroll 1
  for (; column + kBatch <= width; column += kBatch) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = static_cast<float>(row[column + i]);
    visit(column, values);
  }
#pragma unroll 1
  for (; column < width; ++column) {
    const float value[] = {static_cast<float>(row[column])};
    visit(column, value);
  }
}

// The last pack of a tensor may be partial.
template <class T>
__device__ __forceinline__ void store_run(T* destination, const T* staged, int count) {
  const int whole = count & -kPackSize<T>;
  for (int i = threadIdx.x * kPackSize<T>; i < whole; i += blockDim.x * kPackSize<T>) {
    Pack<T>::load(staged + i).store(destination + i);
  }
  if (const int i = whole + threadIdx.x; i < count) destination[i] = staged[i];
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    norm_staged_kernel(const __grid_constant__ NormForwardParams params) {
  extern __shared__ float4 shared_memory[];
  const int width = static_cast<int>(params.sweep.tiling.width), room = blockDim.x * width;
  const int64_t first_row = int64_t{blockIdx.x} * blockDim.x, first = first_row * width;
  const int rows = static_cast<int>(min(int64_t{blockDim.x}, params.sweep.tiling.rows - first_row));
  const int count = rows * width, step = blockDim.x * kPackSize<T>;
  T* staged = reinterpret_cast<T*>(shared_memory);
  float2* affine = reinterpret_cast<float2*>(staged + (params.residual.data ? 2 : 1) * room);
  await_prior_kernels();

  for (int i = threadIdx.x * kPackSize<T>; i < count; i += step) {
    copy_async(staged + i, params.x.row<T>(first_row) + i);
    if (params.residual.data) copy_async(staged + room + i, params.residual.row<T>(first_row) + i);
  }
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    const auto read = [&](const void* parameter, float neutral) {
      if (!parameter) return neutral;
      if (params.fp32_parameters) return static_cast<const float*>(parameter)[column];
      return static_cast<float>(static_cast<const T*>(parameter)[column]);
    };
    affine[column] = {read(params.weight, 1.0f), read(params.bias, -0.0f)};
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  if (params.residual.data) {
    for (int i = threadIdx.x * kPackSize<T>; i < count; i += step) {
      (Pack<T>::load(staged + i) + Pack<T>::load(staged + room + i)).store(staged + i);
    }
    __syncthreads();
    store_run(static_cast<T*>(params.total) + first, staged, count);
  }
  __syncthreads();

  // Rows an odd number of words apart are in different banks: at an odd 16-bit width, every other.
  const int half = blockDim.x / 2;
  const bool alternates = sizeof(T) == 2 && width % 2;
  const int own = alternates ? threadIdx.x % half * 2 + threadIdx.x / half : threadIdx.x;
  T* row = staged + own * width;
  const int columns = own < rows ? width : 0;
  const auto measure_about = [&](float pivot) {
    float sum = 0, squares = 0;
    walk(row, columns, [&](int, const auto& values) {
      float some = 0, some_squares = 0;
      for (const float value : values) {
        some += value - pivot, some_squares += (value - pivot) * (value - pivot);
      }
      sum += some, squares += some_squares;
    });
    return Moments{static_cast<float>(width), pivot, params.centered ? sum : 0, squares};
  };
  Moments moments = measure_about(0);
  recenter(moments, [&](float pivot) { moments = measure_about(pivot); });
  const Standardizer standardize(moments, params.per_column, params.eps);
  walk(row, columns, [&]<int kCount>(int column, const float (&values)[kCount]) {
    const auto pairs = Pack<float, 2 * kCount>::load(&affine[column].x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      row[column + i] =
          static_cast<T>(fmaf(standardize(values[i]), pairs[2 * i], pairs[2 * i + 1]));
    }
  });
  __syncthreads();
  store_run(static_cast<T*>(params.out) + first, staged, count);
}

}  // namespace

void norm_forward_staged(const Context& context, const NormForwardParams& params) {
  const RowTiling& tiling = params.sweep.tiling;
  dispatch_float(params.dtype, [&]<class T>() {
    launch<norm_staged_kernel<T>>(
        context, {tiling.teams(), tiling.block_threads, params.shared_bytes}, params);
  });
}

}  // namespace hpc
