#include <cutlass/fast_math.h>

#include "conv/implicit/sm90/rearrange.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc::sm90::conv {
namespace {

// A block copies 64 pixels by 8 octets of channels, two for each thread.
constexpr int kThreads = 256, kTilePixels = 64, kTileOctets = 8, kOctet = 8;
constexpr int kTurns = kTilePixels * kTileOctets / kThreads;

struct Copy {
  Rearranged operand;
  cutlass::FastDivmod rows, columns, group_octets, octet_tiles;
  int pixels, octets, blocks = 0;
  bool is_packed, is_turned;

  explicit Copy(const Rearranged& copied) : operand(copied) {
    if (!operand.target) return;
    const auto& [bytes, parts, images, row_axis, column_axis, groups, channels, padded] =
        operand.layout;
    rows = row_axis.size;
    columns = column_axis.size;
    group_octets = padded / kOctet;
    pixels = images.size * row_axis.size * column_axis.size;
    octets = groups.size * group_octets.divisor;
    octet_tiles = ceil_div(octets, kTileOctets);
    blocks = ceil_div(pixels, kTilePixels) * octet_tiles.divisor;
    const int64_t strides = images.stride | row_axis.stride | column_axis.stride | groups.stride;
    is_turned = channels.stride != 1;
    is_packed = !is_turned && channels.size % kOctet == 0 &&
                (reinterpret_cast<uintptr_t>(operand.source) | strides * bytes) % 16 == 0;
  }
};

struct Copies {
  Copy of[2];
};

template <class Bits>
__device__ __forceinline__ void load(const Copy& copy, int pixel, int octet,
                                     uint4 (&words)[sizeof(Bits) / 2]) {
  const Rearrangement& layout = copy.operand.layout;
  int row, column, channel;
  const int image = copy.rows.divmod(row, copy.columns.divmod(column, pixel));
  const int group = copy.group_octets.divmod(channel, octet);
  channel *= kOctet;
  const int count = pixel < copy.pixels && octet < copy.octets ? layout.channels.size - channel : 0;
  const Bits* source = static_cast<const Bits*>(copy.operand.source) +
                       image * layout.images.stride + row * layout.rows.stride +
                       column * layout.columns.stride + group * layout.groups.stride +
                       channel * layout.channels.stride;
  if (copy.is_packed) {
#pragma unroll
    for (int i = 0; i < sizeof(Bits) / 2; ++i) {
      words[i] = count > 0 ? __ldg(reinterpret_cast<const uint4*>(source) + i) : uint4{};
    }
    return;
  }
  uint32_t values[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i, source += layout.channels.stride) {
    values[i] = i < count ? __ldg(source) : 0;
  }
  const auto& [a, b, c, d, e, f, g, h] = values;
  if constexpr (sizeof(Bits) == 2) {
    words[0] = {a | b << 16, c | d << 16, e | f << 16, g | h << 16};
  } else {
    words[0] = {a, b, c, d};
    words[1] = {e, f, g, h};
  }
}

// Takes the next part off a value. Infinity and NaN wait for the last part, which meets only the
// other factor's first. In their place the parts before have a one, to carry the sign.
__device__ __forceinline__ float take_part(float& rest, bool is_last) {
  constexpr float kLargest = 0x1.fep127f;
  if (!isfinite(rest)) return is_last ? rest : copysignf(1.0f, rest);
  const float part = __bfloat162float(__float2bfloat16_rn(fminf(fmaxf(rest, -kLargest), kLargest)));
  rest = (rest - part) * kPartScale;
  return part;
}

template <class Bits>
__device__ __forceinline__ void store(const Copy& copy, int pixel, int octet,
                                      const uint4 (&words)[sizeof(Bits) / 2]) {
  constexpr int kWords = sizeof(Bits) / 2;
  if (pixel >= copy.pixels || octet >= copy.octets) return;
  const int parts = copy.operand.layout.parts;
  const int64_t index = int64_t{pixel} * parts * copy.octets + octet;
  auto* target = static_cast<uint4*>(copy.operand.target);
  if constexpr (kWords == 2) {
    if (parts > 1) {
      auto rest = bits_as<Pack<float, kOctet>>(words);
#pragma unroll 1
      for (int part = 0; part < parts; ++part) {
        const auto pack =
            Pack<bf16>::from([&](int i) { return take_part(rest.words[i], part + 1 == parts); });
        __stcg(target + index + part * copy.octets, bits_as<uint4>(pack));
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) __stcg(target + index * kWords + i, words[i]);
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    rearrange_kernel(const __grid_constant__ Copies copies) {
  constexpr int kWords = sizeof(Bits) / 2;
  __shared__ uint4 turned[kWords][kTilePixels][kTileOctets + 1];
  const bool is_second = blockIdx.x >= copies.of[0].blocks;
  const Copy& copy = copies.of[is_second];
  int first_octet;
  const int first_pixel =
      kTilePixels *
      copy.octet_tiles.divmod(first_octet, blockIdx.x - is_second * copies.of[0].blocks);
  first_octet *= kTileOctets;
  await_prior_kernels();
  uint4 words[kTurns][kWords];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const unsigned index = threadIdx.x + turn * kThreads;
    load<Bits>(copy, first_pixel + (copy.is_turned ? index % kTilePixels : index / kTileOctets),
               first_octet + (copy.is_turned ? index / kTilePixels : index % kTileOctets),
               words[turn]);
  }
  if (copy.is_turned) {
#pragma unroll
    for (int i = 0; i < kTurns * kWords; ++i) {
      const unsigned index = threadIdx.x + i / kWords * kThreads;
      turned[i % kWords][index % kTilePixels][index / kTilePixels] = words[i / kWords][i % kWords];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTurns * kWords; ++i) {
      const unsigned index = threadIdx.x + i / kWords * kThreads;
      words[i / kWords][i % kWords] = turned[i % kWords][index / kTileOctets][index % kTileOctets];
    }
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const unsigned index = threadIdx.x + turn * kThreads;
    store<Bits>(copy, first_pixel + index / kTileOctets, first_octet + index % kTileOctets,
                words[turn]);
  }
}

}  // namespace

void rearrange(const Context& context, const RearrangeParams& params) {
  const Copies copies{{Copy(params.first), Copy(params.second)}};
  const LaunchShape shape{int64_t{copies.of[0].blocks} + copies.of[1].blocks, kThreads};
  if (params.first.layout.element_bytes == 2) {
    launch<rearrange_kernel<uint16_t>>(context, shape, copies);
  } else {
    launch<rearrange_kernel<uint32_t>>(context, shape, copies);
  }
}

}  // namespace hpc::sm90::conv
