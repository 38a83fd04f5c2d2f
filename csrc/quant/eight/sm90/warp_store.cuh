// Finishes a warp's 16 rows of a tile, in strips of 64 columns, through a few buffers in shared
// memory. The copy engine empties those while the warp multiplies the next tile. What it cannot
// store, ragged rows and strips of 8 bits, the warp copies itself.
#pragma once

#include <cute/arch/copy_sm90.hpp>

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
    is_copied = !output.scale && product.n() % (16 / bytes) == 0;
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
    const Type type = product_.output.type;
    const bool is_plain = destination_.is_copied && product_.output.activation == Activation::kNone;
    if (is_plain && type == Type::kBf16) return store_plainly<bf16>(sums, corner);
    if (is_plain && type == Type::kFp16) return store_plainly<fp16>(sums, corner);
    store_anyhow(sums, corner);
  }

  // Before the block exits.
  __device__ __forceinline__ void close() const { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kStrips = ceil_div(kTileN, kStripColumns), kValues = kStripColumns / 2;
  using Strip = float[kValues];

  // The last strip may overlap the one before.
  static __device__ __forceinline__ int first_column(int strip) {
    return min(strip * kStripColumns, kTileN - kStripColumns);
  }

  // Anew, or the compiler would keep all that follows from them in registers through a loop.
  __device__ __forceinline__ void read_lane_and_scales() {
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane_));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_scales_[half] = terms_.row_scales[first_row_ + lane_ / 4 + 8 * half];
    }
  }

  template <class Sum>
  __device__ __forceinline__ void scale(const Sum (&sums)[kTileN / 2], int strip,
                                        Strip& values) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int column = first_column(strip) + i / 4 * 8 + lane_ % 4 * 2;
      const auto scales = Pack<float, 2>::load(&terms_.column_scales[column]);
      const auto bias = Pack<float, 2>::load(&terms_.bias[column]);
      values[i] = scaled(sums[first_column(strip) / 2 + i], row_scales_[i / 2 % 2], scales[i % 2],
                         bias[i % 2]);
    }
  }

  // Registers have no address, so each strip has its own branch.
  template <int kFirst = 0, class Sum>
  __device__ __forceinline__ void scale_any(const Sum (&sums)[kTileN / 2], int strip,
                                            Strip& values) const {
    if constexpr (kFirst + 1 < kStrips) {
      if (strip != kFirst) return scale_any<kFirst + 1>(sums, strip, values);
    }
    scale(sums, kFirst, values);
  }

  template <class T, class Sum>
  __device__ __forceinline__ void store_plainly(const Sum (&sums)[kTileN / 2], Place corner) {
    read_lane_and_scales();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Strip values;
      scale(sums, strip, values);
      copy_by_engine(stage_halves<T>(values), {corner.row, corner.column + first_column(strip)});
    }
  }

  template <class Sum>
  __device__ __forceinline__ void store_anyhow(const Sum (&sums)[kTileN / 2], Place corner) {
    const RunWriter writer(product_.output);
    const Type type = product_.output.type;
#pragma unroll 1
    for (int strip = 0; strip < kStrips; ++strip) {
      read_lane_and_scales();
      Strip values;
      scale_any(sums, strip, values);
      writer.activate_all(values);
      const Place start{corner.row, corner.column + first_column(strip)};
      if (type == Type::kBf16 || type == Type::kFp16) {
        copy<uint16_t>(
            type == Type::kBf16 ? stage_halves<bf16>(values) : stage_halves<fp16>(values), start);
      } else if (type == Type::kFp32) {
        copy<float>(stage_floats(values, 0), start);
        copy<float>(stage_floats(values, kValues / 2),
                    {start.row, start.column + kStripColumns / 2});
      } else {
        const char* buffer = stage_bytes(writer.narrowed(values));
        product_.n() % 16 ? copy_by_warp<uint8_t>(buffer, start)
                          : copy_by_warp<uint8_t, uint4>(buffer, start);
      }
    }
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

  // Swizzled as the copy engine expects.
  static __device__ __forceinline__ unsigned offset(unsigned row, unsigned bytes) {
    return row * kBoxBytes + (bytes ^ row % 8 * 16);
  }

  // Of the lane's pair of values that starts at `index`.
  __device__ __forceinline__ unsigned pair_offset(int index, int value_bytes) const {
    return offset(lane_ / 4, (index / 4 * 8 + lane_ % 4 * 2) * value_bytes) +
           index / 2 % 2 * 8 * kBoxBytes;
  }

  template <class T>
  __device__ __forceinline__ const char* stage_halves(const Strip& values) {
    const auto pairs = Pack<T, kValues>::from([&](int i) { return values[i]; });
    char* buffer = free_buffer();
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 4) {
      const uint32_t* words = &pairs.words[i];
      char* line = buffer + offset(lane_ % kWarpRows, 8 * i + lane_ / kWarpRows * 16);
      cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                    *reinterpret_cast<cute::uint128_t*>(line));
    }
    return buffer;
  }

  // Half a strip.
  __device__ __forceinline__ const char* stage_floats(const Strip& values, int first) {
    char* buffer = free_buffer();
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 2) {
      *reinterpret_cast<float2*>(buffer + pair_offset(i, 4)) = {values[first + i],
                                                                values[first + i + 1]};
    }
    return buffer;
  }

  __device__ __forceinline__ const char* stage_bytes(const Pack<uint32_t, kValues / 4>& bytes) {
    char* buffer = free_buffer();
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      *reinterpret_cast<uint16_t*>(buffer + pair_offset(i, 1)) = bytes.words[i / 4] >> i % 4 * 8;
    }
    return buffer;
  }

  template <class Element>
  __device__ __forceinline__ void copy(const char* buffer, Place start) const {
    destination_.is_copied ? copy_by_engine(buffer, start) : copy_by_warp<Element>(buffer, start);
  }

  __device__ __forceinline__ void copy_by_engine(const char* buffer, Place start) const {
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      cute::SM90_TMA_STORE_3D::copy(&destination_.map, buffer, start.column, start.row, 0);
      cute::tma_store_arrive();
    }
  }

  // A lane moves a `Unit` at a time.
  template <class Element, class Unit = Element>
  __device__ __forceinline__ void copy_by_warp(const char* buffer, Place start) const {
    constexpr int kUnits = (sizeof(Element) == 1 ? kStripColumns : kBoxBytes) / sizeof(Unit);
    constexpr int kLanes = kUnits < kWarpSize ? kUnits : kWarpSize, kPassRows = kWarpSize / kLanes;
    constexpr int kUnitColumns = sizeof(Unit) / sizeof(Element), kAtOnce = kPassRows > 1 ? 2 : 8;
    const int n = product_.n(), unit = lane_ % kLanes, first_row = lane_ / kLanes;
    const int rows = product_.m() - start.row, columns = n - start.column;
    Element* line = static_cast<Element*>(product_.output.out) +
                    int64_t{start.row + first_row} * n + start.column;
    __syncwarp();
#pragma unroll 1
    for (int done = 0; done < kWarpRows; done += kAtOnce * kPassRows) {
      Unit units[kAtOnce][kUnits / kLanes];
#pragma unroll
      for (int i = 0; i < kAtOnce * kUnits / kLanes; ++i) {
        const int row = first_row + i % kAtOnce * kPassRows, index = unit + i / kAtOnce * kLanes;
        units[i % kAtOnce][i / kAtOnce] = *reinterpret_cast<const Unit*>(
            buffer + done * kBoxBytes + offset(row, index * sizeof(Unit)));
      }
#pragma unroll
      for (int pass = 0; pass < kAtOnce; ++pass, line += int64_t{kPassRows} * n) {
#pragma unroll
        for (int i = 0; i < kUnits / kLanes; ++i) {
          const int column = (unit + i * kLanes) * kUnitColumns;
          if (done + first_row + pass * kPassRows < rows && column < columns) {
            __stwb(reinterpret_cast<Unit*>(line + column), units[pass][i]);
          }
        }
      }
    }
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
