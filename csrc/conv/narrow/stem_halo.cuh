// A stem's input in shared memory. Each pixel is padded to four channels, and so is one load.
#pragma once

#include "conv/narrow/tiles.cuh"

namespace hpc::conv::narrow {

constexpr int kStemChannels = 4, kPixelBytes = 2 * kStemChannels;

struct StemHalo {
  Box box;
  int pitch;  // In pixels. Modulo the banks, a row's first tap follows the last one's of the row
              // above.
  int zeros;  // Their offset in bytes, after the last row.

  StemHalo(const Geometry& g, const Tiling& t)
      : box(1, span_of(t.rows, g.stride_h, g.kernel_h, g.dilation_h),
            span_of(t.columns, g.stride_w, g.kernel_w, g.dilation_w)),
        pitch(box.columns.divisor + ((g.kernel_w - box.columns.divisor) & 15)),
        zeros(box.rows.divisor * pitch * kPixelBytes) {}

  __host__ __device__ int bytes() const { return (zeros / kPackBytes + 2) * kPackBytes; }

  __device__ __forceinline__ int offset(int row, int column) const {
    return (row * pitch + column) * kPixelBytes;
  }

  __device__ __forceinline__ int tap_offset(const Geometry& g, int tap) const {
    if (tap >= g.kernel_h * g.kernel_w) return kNowhere;
    return offset(tap / g.kernel_w * g.dilation_h, tap % g.kernel_w * g.dilation_w);
  }

  __device__ __forceinline__ void clear_zeros(char* memory) const {
    if (threadIdx.x == 0) *reinterpret_cast<uint2*>(memory + zeros) = {};
  }

  __device__ __forceinline__ uint2 read(const char* memory, int offset) const {
    return *reinterpret_cast<const uint2*>(memory + min(offset, zeros));
  }

  template <int kAtOnce>
  __device__ __forceinline__ void load(char* memory, const Image& x, const Spot& corner) const {
    const int64_t stride = x.channel_stride;
#pragma unroll 1
    for (int first = threadIdx.x; first < box.count(); first += kAtOnce * kThreads) {
      uint16_t values[kAtOnce][kStemChannels];
      int places[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pixel = min(first + i * kThreads, box.count() - 1);
        Spot spot{};
        spot.row = box.columns.divmod(spot.column, pixel);
        places[i] = offset(spot.row, spot.column);
        spot = spot + corner;
        const int count = x.has(spot) ? x.channels : 0;
        const uint16_t* source = x.data + x.offset(spot);
#pragma unroll
        for (int c = 0; c < kStemChannels; ++c) {
          values[i][c] = c < count ? __ldg(source + c * stride) : 0;
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads >= box.count()) break;
        *reinterpret_cast<uint2*>(memory + places[i]) = {
            __byte_perm(values[i][0], values[i][1], 0x5410),
            __byte_perm(values[i][2], values[i][3], 0x5410)};
      }
    }
  }
};

}  // namespace hpc::conv::narrow
