// Moves tiles between a tensor and shared memory, where each channel is a plane of its own.
#pragma once

#include <tuple>

#include "conv/depthwise/depthwise.h"
#include "device/math.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::conv::depthwise {

// Each further eight planes start half-way round the banks.
constexpr int kOctetSkew = 64;

// Planes of 16-bit values, one for each of the block's warps.
struct Planes {
  char* first;
  int bytes;
  int pitch;  // In bytes too.

  __device__ char* at(int plane, int row = 0, int column = 0) const {
    return first + plane * bytes + plane / 8 * kOctetSkew + row * pitch + column * 2;
  }
};

// A window on some channels of an image. `left` and `columns` are multiples of 8.
struct Patch {
  uint16_t* planes;
  Strides strides;
  int channels, height, width;
  int top, left, rows, columns;

  __device__ bool has(int row, int column) const {
    return static_cast<unsigned>(top + row) < static_cast<unsigned>(height) &&
           static_cast<unsigned>(left + column) < static_cast<unsigned>(width);
  }

  __device__ uint16_t* at(int channel, int row, int column) const {
    return planes + channel * strides.channel + (top + row) * strides.row +
           (left + column) * strides.column;
  }
};

// Counts through a grid `step` places at a time, without dividing.
struct GridWalk {
  int row, column, columns, row_step, column_step;

  __device__ GridWalk(int first, int step, int columns) : columns(columns) {
    row = thread_quotient(first, columns), column = first - row * columns;
    row_step = thread_quotient(step, columns), column_step = step - row_step * columns;
  }

  __device__ void advance() {
    row += row_step, column += column_step;
    if (column >= columns) column -= columns, ++row;
  }
};

// With channels last, a thread has eight channels of two neighbouring places.
struct Octet {
  int channel;
  GridWalk pair;

  __device__ explicit Octet(const Patch& patch)
      : channel(threadIdx.x % (blockDim.x / 256) * 8),
        pair(threadIdx.x / (blockDim.x / 256), 256, patch.columns / 2) {}
};

__device__ __forceinline__ void load_octets(const Patch& patch, const Planes& planes) {
#if __CUDA_ARCH__ >= 900
  constexpr int kPairsInFlight = 4;
#else
  constexpr int kPairsInFlight = 3;  // A fourth would spill.
#endif
  Octet own(patch);
  if (own.channel >= patch.channels) return;
#pragma unroll 1
  while (own.pair.row < patch.rows) {
    Pack<uint32_t, 4> packs[kPairsInFlight][2] = {};
    char* targets[kPairsInFlight];
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i, own.pair.advance()) {
      const int row = own.pair.row, column = own.pair.column * 2;
      targets[i] = row < patch.rows ? planes.at(own.channel, row, column) : nullptr;
      const uint16_t* source = patch.at(own.channel, row, column);
#pragma unroll
      for (int j = 0; j < 2; ++j, source += patch.strides.column) {
        if (row < patch.rows && patch.has(row, column + j)) {
          packs[i][j] = Pack<uint32_t, 4>::load(reinterpret_cast<const uint32_t*>(source));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      if (!targets[i]) break;
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        *reinterpret_cast<uint32_t*>(targets[i] + c * planes.bytes) = __byte_perm(
            packs[i][0].words[c / 2], packs[i][1].words[c / 2], c % 2 ? 0x7632 : 0x5410);
      }
    }
  }
}

__device__ __forceinline__ void store_octets(const Patch& patch, const Planes& planes) {
  Octet own(patch);
  if (own.channel >= patch.channels) return;
#pragma unroll 2
  for (; own.pair.row < patch.rows; own.pair.advance()) {
    const int row = own.pair.row, column = own.pair.column * 2;
    const char* source = planes.at(own.channel, row, column);
    uint32_t words[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      words[c] = *reinterpret_cast<const uint32_t*>(source + c * planes.bytes);
    }
    uint16_t* target = patch.at(own.channel, row, column);
#pragma unroll
    for (int j = 0; j < 2; ++j, target += patch.strides.column) {
      const auto pair = [&](int c) {
        return __byte_perm(words[c], words[c + 1], j ? 0x7632 : 0x5410);
      };
      sm80::store_if(patch.has(row, column + j), target, uint4{pair(0), pair(2), pair(4), pair(6)});
    }
  }
}

// Otherwise a warp moves its own plane: `move(global, shared, exists)` takes kRun columns.
template <int kRun, class Move>
__device__ __forceinline__ void each_run(const Patch& patch, const Planes& planes, Move move) {
  const int plane = threadIdx.x / kWarpSize;
  if (plane >= patch.channels) return;
  GridWalk walk(threadIdx.x % kWarpSize, kWarpSize, patch.columns / kRun);
#pragma unroll 2
  for (; walk.row < patch.rows; walk.advance()) {
    const int row = walk.row, column = walk.column * kRun;
    move(patch.at(plane, row, column), planes.at(plane, row, column), patch.has(row, column));
  }
}

__device__ __forceinline__ void load_elements(const Patch& patch, const Planes& planes) {
  constexpr int kLoadsInFlight = 8;
  const int plane = threadIdx.x / kWarpSize;
  if (plane >= patch.channels) return;
  GridWalk walk(threadIdx.x % kWarpSize, kWarpSize, patch.columns);
#pragma unroll 1
  while (walk.row < patch.rows) {
    GridWalk again = walk;
    uint32_t values[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, walk.advance()) {
      if (walk.row < patch.rows && patch.has(walk.row, walk.column)) {
        values[i] = *patch.at(plane, walk.row, walk.column);
      }
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, again.advance()) {
      if (again.row < patch.rows) {
        *reinterpret_cast<uint16_t*>(planes.at(plane, again.row, again.column)) = values[i];
      }
    }
  }
}

template <class Body>
__device__ __forceinline__ void with_run(int run, Body body) {
  if (run == 8) return body.template operator()<8>();
  if (run == 4) return body.template operator()<4>();
  body.template operator()<2>();
}

// What lies outside the image becomes zero. The caller waits for the copies.
__device__ __forceinline__ void load_patch(const Patch& patch, const Planes& planes, int run) {
  if (run == 0) return load_octets(patch, planes);
  if (run == 1) return load_elements(patch, planes);
  with_run(run, [&]<int kRun>() {
    each_run<kRun>(patch, planes, [](const uint16_t* source, char* target, bool exists) {
      if constexpr (kRun == 8) return sm80::copy_pack(sm80::shared_address(target), source, exists);
      asm volatile(
          "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
          "cp.async.ca.shared.global [%0], [%1], %3, absent; }" ::"r"(sm80::shared_address(target)),
          "l"(source), "r"(int{exists}), "n"(kRun * 2)
          : "memory");
    });
  });
}

__device__ __forceinline__ void store_patch(const Patch& patch, const Planes& planes, int run) {
  const auto store = [&]<int kRun>() {
    using Bits =
        std::tuple_element_t<kRun / 2 - kRun / 8, std::tuple<uint16_t, uint32_t, uint2, uint4>>;
    each_run<kRun>(patch, planes, [](uint16_t* target, const char* source, bool exists) {
      sm80::store_if(exists, target, *reinterpret_cast<const Bits*>(source));
    });
  };
  if (run == 0) return store_octets(patch, planes);
  if (run == 1) return store.template operator()<1>();
  with_run(run, store);
}

}  // namespace hpc::conv::depthwise
