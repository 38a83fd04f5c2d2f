// A block's share of the batch, on its way into shared memory and out of it.
#pragma once

#include "gemm/small/small.h"
#include "tile/sm80/instructions.cuh"

namespace hpc::small {

using sm80::kPackBytes;

// Places are addresses in shared memory: an offset would have its base worked out at every use.
template <class T>
__device__ __forceinline__ T* in_shared(int place) {
  return static_cast<T*>(__cvta_shared_to_generic(place));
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

// One chunk in each pass over a share.
struct Copies {
  const char* source;
  int place;
  int reach;  // The bytes from `source` on within which there are chunks to copy.

  __device__ __forceinline__ void start(const Staging& staging) {
#pragma unroll 1
    while (reach > 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The way through L1 measures up to a tenth faster.
        asm volatile(
            "{ .reg .pred p; setp.gt.s32 p, %2, 0;\n"
            "@p cp.async.ca.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(place),
            "l"(source), "r"(reach)
            : "memory");
        source += static_cast<unsigned>(staging.pass_stride);
        reach -= staging.pass_stride;
        place += staging.pass_pitch;
      }
    }
  }
};

class Share {
 public:
  __device__ __forceinline__ explicit Share(const Params& params) {
    extern __shared__ __align__(128) char small_memory[];
    base_ = __shfl_sync(kFullWarp, sm80::shared_address(small_memory), 0);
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
  __device__ __forceinline__ Copies copies(const Operand& operand, int index) const {
    const Staging& staging = operand.staging;
    const int64_t skipped = start(staging);
    const char* first = static_cast<const char*>(operand.data) + skipped;
    const auto [run, chunk] = divide(index, staging.run_chunks);
    const auto [outer, inner] = divide(run, staging.inner_runs);
    const int place =
        origin(staging.pitches, first) + outer * staging.outer_pitch + inner * staging.inner_pitch;
    const int along = chunk * kPackBytes - (place & (kPackBytes - 1));
    const int offset = outer * staging.outer_stride + inner * staging.inner_stride + along;
    const int span = min(staging.extent - skipped, int64_t{staging.span});
    const int reach = min(span - offset, (staging.outer_runs - outer) * staging.outer_stride);
    const bool exists = index < staging.pass_chunks && along < staging.run_bytes;
    return {first + offset, place + along, exists ? reach : 0};
  }

  __device__ __forceinline__ View view(const Operand& operand, int matrix) const {
    const char* first = static_cast<const char*>(operand.data) + start(operand.staging);
    return view(operand.staging.pitches, first, matrix);
  }

  __device__ __forceinline__ View out_view(const Shares& shares, int matrix) const {
    return view(shares.results.pitches, out_, matrix);
  }

  __device__ __forceinline__ void store(const Results& results) const {
    const unsigned begin = reinterpret_cast<uintptr_t>(out_) % kPackBytes, end = begin + out_bytes_;
    char* const aligned = out_ - begin;
    const int staged = base_ + results.pitches.offset;
    const unsigned end_whole = end / kPackBytes;
    const auto read = [&](unsigned chunk) {
      const int padding = divide(chunk, results.run_chunks).quotient * results.padding;
      return in_shared<uint4>(staged + padding)[chunk];
    };
#pragma unroll 1
    for (unsigned chunk = (begin > 0) + threadIdx.x; chunk < end_whole; chunk += 2 * blockDim.x) {
      const unsigned next = chunk + blockDim.x;
      const uint4 first = read(chunk), second = read(min(next, end_whole - 1));
      reinterpret_cast<uint4*>(aligned)[chunk] = first;
      if (next < end_whole) reinterpret_cast<uint4*>(aligned)[next] = second;
    }
    // The chunks at the two ends may be shared with the neighbours. There is then no padding.
    if ((begin | end) % kPackBytes && threadIdx.x < kPackBytes) {
      const unsigned chunk = threadIdx.x < kPackBytes / 2 ? 0 : end_whole;
      const unsigned byte = chunk * kPackBytes + threadIdx.x * 2 % kPackBytes;
      if (begin <= byte && byte < end) {
        *reinterpret_cast<uint16_t*>(aligned + byte) = *in_shared<uint16_t>(staged + byte);
      }
    }
  }

 private:
  __device__ __forceinline__ int64_t start(const Staging& staging) const {
    return group_ * staging.group_stride + part_ * staging.part_stride;
  }

  __device__ __forceinline__ int origin(const Pitches& pitches, const char* first) const {
    return base_ + pitches.offset + reinterpret_cast<uintptr_t>(first) % kPackBytes;
  }

  __device__ __forceinline__ View view(const Pitches& pitches, const char* first,
                                       int matrix) const {
    return {origin(pitches, first) + matrix * pitches.matrix, pitches.row, pitches.column};
  }

  int base_;
  unsigned group_, part_;
  char* out_;
  int out_bytes_;
};

}  // namespace hpc::small
