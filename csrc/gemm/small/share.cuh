// A block's share of the batch, on its way into shared memory and out of it.
#pragma once

#include "device/pack.cuh"
#include "device/row_share.cuh"
#include "gemm/small/small.h"

namespace hpc::small {

constexpr int kChunkBytes = 16;

template <class T>
__device__ __forceinline__ T* in_shared(int offset) {
  extern __shared__ __align__(128) char shared[];
  return reinterpret_cast<T*>(shared + offset);
}

struct Division {
  int quotient, remainder;
};

// Exact while count * divisor < 2^31, which the size of shared memory ensures.
__device__ __forceinline__ Division divide(unsigned count, const Divisor& divisor) {
  const unsigned quotient = __umulhi(2 * count, divisor.reciprocal);
  return {static_cast<int>(quotient), static_cast<int>(count - quotient * divisor.value)};
}

// One matrix in shared memory. Rows and columns past its edge may be read, and hold anything.
struct View {
  int origin, row_pitch, column_pitch;

  __device__ __forceinline__ int at(int row, int column) const {
    return origin + row * row_pitch + column * column_pitch;
  }
};

class Share {
 public:
  __device__ __forceinline__ explicit Share(const Params& params) {
    const Shares& shares = params.shares;
    group_ = shares.parts == 1 ? blockIdx.x : blockIdx.x / shares.parts;
    part_ = blockIdx.x - group_ * shares.parts;
    const int matrix = group_ * shares.matrices, row = part_ * shares.rows;
    const int row_bytes = shares.n * (shares.out_dtype == DType::kFp32 ? 4 : 2);
    out_ = static_cast<char*>(params.out) + (int64_t{matrix} * shares.m + row) * row_bytes;
    out_bytes_ =
        min(shares.matrices, shares.batch - matrix) * min(shares.rows, shares.m - row) * row_bytes;
  }

  // The last share may reach past the batch or the rows; it then stops at the tensor's end.
  __device__ __forceinline__ void start_loading(const Operand& operand, bool l1) const {
    const Staging& staging = operand.staging;
    const uintptr_t first = start(operand);
    const uintptr_t end = reinterpret_cast<uintptr_t>(operand.data) + staging.extent;
    const int origin = staging.pitches.offset + first % kChunkBytes;
    const auto copy = [&](int place, uintptr_t source) {
      if (l1) return copy_async<true>(in_shared<char>(place), reinterpret_cast<void*>(source));
      copy_async(in_shared<char>(place), reinterpret_cast<void*>(source));
    };
    if (staging.chunks == staging.run_chunks.value) {
      const int length = min(end - first, uintptr_t(staging.run_bytes));
#pragma unroll 1
      for (int along = threadIdx.x * kChunkBytes - first % kChunkBytes; along < length;
           along += blockDim.x * kChunkBytes) {
        copy(origin + along, first + along);
      }
      return;
    }
#pragma unroll 1
    for (int index = threadIdx.x; index < staging.chunks; index += blockDim.x) {
      const auto [run, chunk] = divide(index, staging.run_chunks);
      const auto [outer, inner] = divide(run, staging.inner_runs);
      const int place = origin + outer * staging.outer_pitch + inner * staging.inner_pitch;
      const int along = chunk * kChunkBytes - (place & (kChunkBytes - 1));
      const uintptr_t source = first + along + uint64_t{unsigned(outer)} * staging.outer_stride +
                               uint64_t{unsigned(inner)} * staging.inner_stride;
      if (along < staging.run_bytes && source < end) copy(place + along, source);
    }
  }

  __device__ __forceinline__ View view(const Operand& operand, int matrix) const {
    return view(operand.staging.pitches, start(operand), matrix);
  }

  __device__ __forceinline__ View out_view(const Shares& shares, int matrix) const {
    return view(shares.out, reinterpret_cast<uintptr_t>(out_), matrix);
  }

  __device__ __forceinline__ void store(const Shares& shares) const {
    const int begin = reinterpret_cast<uintptr_t>(out_) % kChunkBytes, end = begin + out_bytes_;
    char* const aligned = out_ - begin;
    const int first_whole = begin > 0, end_whole = end / kChunkBytes;
#pragma unroll 1
    for (int chunk = first_whole + threadIdx.x; chunk < end_whole; chunk += blockDim.x) {
      const int padding = divide(chunk, shares.out_run).quotient * shares.out_padding;
      reinterpret_cast<uint4*>(aligned)[chunk] =
          in_shared<uint4>(shares.out.offset + padding)[chunk];
    }
    // The chunks at the two ends may be shared with the neighbours. There is then no padding.
    if ((begin | end) % kChunkBytes && threadIdx.x < kChunkBytes) {
      const int chunk = threadIdx.x < kChunkBytes / 2 ? 0 : end_whole;
      const int byte = chunk * kChunkBytes + threadIdx.x * 2 % kChunkBytes;
      if (begin <= byte && byte < end) {
        *reinterpret_cast<uint16_t*>(aligned + byte) =
            *in_shared<uint16_t>(shares.out.offset + byte);
      }
    }
  }

 private:
  __device__ __forceinline__ uintptr_t start(const Operand& operand) const {
    return reinterpret_cast<uintptr_t>(operand.data) + group_ * operand.staging.group_stride +
           part_ * operand.staging.part_stride;
  }

  static __device__ __forceinline__ View view(const Pitches& pitches, uintptr_t start, int matrix) {
    const int origin = pitches.offset + static_cast<int>(start % kChunkBytes);
    return {origin + matrix * pitches.matrix, pitches.row, pitches.column};
  }

  unsigned group_, part_;
  char* out_;
  int out_bytes_;
};

}  // namespace hpc::small
