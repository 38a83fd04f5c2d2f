// Finishes a warp's 16 rows of a tile, in pieces of 128 bytes a row, through a few buffers in
// shared memory. The copy engine empties those while the warp multiplies the next tile. What it
// cannot store (ragged rows, activations, 8 bits) the warp reads back in fp32 and stores itself.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/wide/sm90/epilogue.cuh"
#include "quant/eight/sm90/stages.cuh"
#include "quant/output.cuh"

namespace hpc::quant::eight {

constexpr int kBufferBytes = kWarpRows * kBoxBytes;

// Must be part of a __grid_constant__ parameter.
struct Destination {
  CUtensorMap map;
  int buffers;
  bool is_copied;

  Destination(const Product& product, int buffers) : map{}, buffers(buffers) {
    const Output& output = product.output;
    const int bytes = output.type == Type::kFp32 ? 4 : 2;
    is_copied =
        !output.scale && output.activation == Activation::kNone && product.n() % (16 / bytes) == 0;
    if (!is_copied) return;
    map = tensor_map({output.out, {product.n(), 0, true}}, bytes, 1, product.m(), product.n(),
                     kWarpRows);
  }
};

template <int kTileN>
class WarpStore {
 public:
  using TileTerms = Terms<kMostRows, kTileN>;

  __device__ __forceinline__ WarpStore(const Product& product, const Destination& destination,
                                       const TileTerms& terms, char* buffers, int warp)
      : product_(product),
        destination_(destination),
        terms_(terms),
        buffers_(buffers + warp * destination.buffers * kBufferBytes),
        first_row_(warp * kWarpRows) {}

  // `corner` is that of the warp's rows, and inside the matrix.
  template <class Sum>
  __device__ __forceinline__ void store(const Sum (&sums)[kTileN / 2], Place corner) {
    // Read anew, or the compiler would keep all that follows from it through the main loop.
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_scales_[half] = terms_.row_scales[first_row_ + lane_ / 4 + 8 * half];
    }
    const Type type = product_.output.type;
    if (destination_.is_copied && type == Type::kBf16) return store_halves<bf16>(sums, corner);
    if (destination_.is_copied && type == Type::kFp16) return store_halves<fp16>(sums, corner);
    store_floats(sums, corner);
  }

  // Before the block exits.
  __device__ __forceinline__ void close() const { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kFloatColumns = kBoxBytes / sizeof(float);

  // The lane's four values in a group of 8 columns.
  template <class Sum>
  __device__ __forceinline__ float4 values(const Sum (&sums)[kTileN / 2], int group) const {
    const int column = 8 * group + lane_ % 4 * 2;
    const auto scales = Pack<float, 2>::load(&terms_.column_scales[column]);
    const auto bias = Pack<float, 2>::load(&terms_.bias[column]);
    const auto value = [&](int i) {
      return scaled(sums[4 * group + i], row_scales_[i / 2], scales[i % 2], bias[i % 2]);
    };
    return {value(0), value(1), value(2), value(3)};
  }

  __device__ __forceinline__ char* free_buffer() {
    asm volatile(
        "{ .reg .pred one, two; setp.eq.b32 one, %0, 1; setp.eq.b32 two, %0, 2;\n"
        "@one cp.async.bulk.wait_group.read 0; @two cp.async.bulk.wait_group.read 1;\n"
        "cp.async.bulk.wait_group.read 3; }" ::"r"(destination_.buffers)
        : "memory");
    __syncwarp();
    return buffers_ + (turn_++ & (destination_.buffers - 1)) * kBufferBytes;
  }

  __device__ __forceinline__ void copy_out(const char* buffer, int row, int column) const {
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_3D::copy(&destination_.map, buffer, column, row, 0);
      cute::tma_store_arrive();
    }
  }

  template <class T, class Sum>
  __device__ __forceinline__ void store_halves(const Sum (&sums)[kTileN / 2], Place corner) {
    constexpr int kGroups = kStripColumns / 8;
#pragma unroll
    for (int strip = 0; strip < kTileN / kStripColumns; ++strip) {
      uint32_t pairs[2 * kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const float4 four = values(sums, strip * kGroups + group);
        pairs[2 * group] = pack_pair<T>(four.x, four.y);
        pairs[2 * group + 1] = pack_pair<T>(four.z, four.w);
      }
      char* buffer = free_buffer();
#pragma unroll
      for (int i = 0; i < 2 * kGroups; i += 4) {
        cute::SM90_U32x4_STSM_N::copy(
            pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3],
            *reinterpret_cast<cute::uint128_t*>(buffer + fragment_offset(8 * i)));
      }
      copy_out(buffer, corner.row, corner.column + strip * kStripColumns);
    }
  }

  // Swizzled as the copy engine expects.
  static __device__ __forceinline__ float* at(char* buffer, unsigned row, unsigned column) {
    return reinterpret_cast<float*>(buffer) + row * kFloatColumns + (column ^ row % 8 * 4);
  }

  template <class Sum>
  __device__ __forceinline__ void store_floats(const Sum (&sums)[kTileN / 2], Place corner) {
    constexpr int kGroups = kFloatColumns / 8;
    const RunWriter writer(product_.output);
    float4 fours[kTileN / 8];
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) fours[group] = values(sums, group);
    const int pieces = ceil_div(min(product_.n() - corner.column, kTileN), kFloatColumns);
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      char* buffer = free_buffer();
      // Given a comparison with `piece`, the compiler would index the sums, in local memory.
      unsigned chosen = 1 << piece * kGroups;
      asm("" : "+r"(chosen));
#pragma unroll
      for (int first = 0; first < kTileN / 8; first += kGroups) {
        if (!(chosen >> first & 1)) continue;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          float* upper = at(buffer, lane_ / 4, 8 * group + lane_ % 4 * 2);
          sm90::store_shared(upper, fours[first + group].x, fours[first + group].y);
          sm90::store_shared(upper + 8 * kFloatColumns, fours[first + group].z,
                             fours[first + group].w);
        }
      }
      const int column = corner.column + piece * kFloatColumns;
      if (destination_.is_copied) {
        copy_out(buffer, corner.row, column);
      } else {
        __syncwarp();
#pragma unroll 1
        for (int row = 0; row < kWarpRows; row += 8) {
          write_rows(writer, buffer + row * kBoxBytes, {corner.row + row, column});
        }
      }
    }
  }

  // Eight rows of a piece. Where they are ragged, a lane takes a column, so that stores coalesce.
  __device__ __forceinline__ void write_rows(const RunWriter& writer, char* lines,
                                             Place corner) const {
    const int m = product_.m(), n = product_.n();
    const bool across = n % kRunLength == 0;
    const int row = corner.row + (across ? lane_ / 4 : 0);
    const int column = corner.column + (across ? lane_ % 4 * kRunLength : lane_);
    RunWriter::Values values;
    if (across) {
#pragma unroll
      for (int i = 0; i < kRunLength; i += 4) {
        const auto quad = Pack<float>::load(at(lines, lane_ / 4, lane_ % 4 * kRunLength + i));
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] = quad[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) values[i] = *at(lines, i, lane_);
    }
    if (row < m && column < n)
      writer.write({int64_t{row} * n + column, n, m - row, across}, values);
  }

  const Product& product_;
  const Destination& destination_;
  const TileTerms& terms_;
  char* const buffers_;
  const int first_row_;
  unsigned turn_ = 0, lane_;
  float row_scales_[2];
};

}  // namespace hpc::quant::eight
