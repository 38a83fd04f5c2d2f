// A block that holds a tile of keys and values, and streams the queries that see them.
#pragma once

#include "attention/backward/sm90/backward.h"
#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/slopes.cuh"
#include "attention/sm90/heads.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/roles.cuh"
#include "attention/sm90/staged_mask.cuh"

namespace hpc::attention::sm90 {

struct KeyArguments {
  HeadsMap streamed[2], held[2], sums;
  MaskSource mask;
  BackwardCall call;
  Schedule schedule;
  Dropout dropout;
  int head_parts, row_parts;
};

// `lane` is its head in the gradients. Past the block's last tile, one has no keys.
using KeyTile = Tile;

// A run of queries of one head, or a mark in place of the head.
struct KeyStep {
  static constexpr int kEndOfTile = -1, kEndOfBlock = -2;
  int head, row;
  bool crosses_band, is_masked;
};

// Two warpgroups have 64 keys each. At a depth of 256 a thread cannot hold both gradients, so they
// share 64 keys, and one hands its weights to the other. With `kSumsQueries` both hand their slopes
// to a third, for the gradient of q.
template <class Element, int kHeadDepth, bool kIsGeneral, bool kSums>
struct KeyShape {
  using T = Element;
  static constexpr int kDepth = kHeadDepth;
  static constexpr bool kGeneral = kIsGeneral, kSumsQueries = kSums, kSharesKeys = kDepth > 128;
  static constexpr int kKeys = kSharesKeys ? 64 : 128, kRows = kDepth == 64 && !kGeneral ? 128 : 64;
  static constexpr bool kCaps = kGeneral && !kSumsQueries;
  // Whether registers allow the weights' gradients to be made along with the scores, and whether
  // they make them wait for the gradient of v.
  static constexpr bool kEarlyGrads = kDepth == 64 && kRows == 64;
  static constexpr bool kLateGrads = kGeneral && kSumsQueries && kDepth > 96;
  static constexpr int kConsumerWarps = kSumsQueries ? 12 : 8;
  static constexpr int kThreads = (kConsumerWarps + 4) * kWarpSize;
  static constexpr int kProducerRegisters = kSumsQueries ? 32 : 40, kSummerRegisters = 64;
  static constexpr int kConsumerRegisters = kSumsQueries ? 208 : 232;

  static constexpr int kSlabs = ceil_div(kDepth, kSlabColumns);
  static constexpr int kKeyBytes = kSlabs * kKeys * kBoxBytes,
                       kRowBytes = kSlabs * kRows * kBoxBytes;
  static constexpr int kHandedBytes = kSumsQueries || kSharesKeys ? 2 * kKeys * kRows : 0;
  static constexpr int kHandedStages = kRows > 64 ? 1 : 2;
  // Two pieces of 16 x 64 sums for each warp of the third warpgroup.
  static constexpr int kStagedBytes = kSumsQueries ? 4 * 2 * 4096 : 0;
  static constexpr int kMaskStages = !kGeneral ? 0 : kSharesKeys ? 2 : 4;
  static constexpr int kMaskBytes = kRows * kBoxBytes;
  static constexpr int kSideBytes =
      kHandedStages * kHandedBytes + kStagedBytes + kMaskStages * kMaskBytes;
  static constexpr int kRoom = (kRows > 64 ? 222 : 224) * 1024 - kSideBytes;
  static constexpr int kKeyStages = 4 * kKeyBytes + 6 * kRowBytes <= kRoom ? 2 : 1;
  static constexpr int kStages = std::min((kRoom - 2 * kKeyStages * kKeyBytes) / kRowBytes / 2, 3);
  static constexpr int kStepSlots = kSumsQueries ? 8 : 4;

  struct alignas(1024) Shared {
    char held[kKeyStages][2][kKeyBytes];  // Keys, then values.
    // The stages of queries and of the output's gradient, what is handed on and staged, the mask.
    char moving[kStages * 2 * kRowBytes + kSideBytes];
    float offsets[kStages][kRows], deltas[kStages][kRows], peaks[kStages][kGeneral ? kRows : 4];
    PipelineBarriers barriers[4];
    KeyStep steps[kStepSlots];
    KeyTile tiles[2][kKeyStages];  // By phase, since one is written before its stage is free.
    // The streaming warp's own, for which it has no registers.
    KeyTile walked;
    Range walked_rows, walked_heads;

    __device__ __forceinline__ KeyTile& tile(const Pipeline& ring) {
      return tiles[ring.phase()][ring.stage()];
    }
    __device__ __forceinline__ char* streamed(int stage, int tensor = 0) {
      return moving + (2 * stage + tensor) * kRowBytes;
    }
    __device__ __forceinline__ char* handed(int stage) {
      return streamed(kStages) + stage * kHandedBytes;
    }
    __device__ __forceinline__ char* staged() { return handed(kHandedStages); }
    __device__ __forceinline__ char* mask() { return staged() + kStagedBytes; }
  };
};

struct KeyRings {
  Pipeline held, streamed, handed, mask;
};

}  // namespace hpc::attention::sm90
