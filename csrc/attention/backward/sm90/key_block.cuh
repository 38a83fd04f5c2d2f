// A block that holds a tile of keys and values, and streams the queries that see them.
#pragma once

#include "attention/backward/sm90/backward.h"
#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/slopes.cuh"
#include "attention/sm90/heads.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/roles.cuh"

namespace hpc::attention::sm90 {

struct KeyArguments {
  HeadsMap streamed[2], held[2], sums;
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
  bool crosses_band, is_altered;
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
  static constexpr int kRoom =
      (kRows > 64 ? 222 : 224) * 1024 - kHandedStages * kHandedBytes - kStagedBytes;
  static constexpr int kKeyStages = 4 * kKeyBytes + 6 * kRowBytes <= kRoom ? 2 : 1;
  static constexpr int kStages = std::min((kRoom - 2 * kKeyStages * kKeyBytes) / kRowBytes / 2, 3);
  static constexpr int kStepSlots = kSumsQueries ? 8 : 4;

  struct alignas(1024) Shared {
    char held[kKeyStages][2][kKeyBytes];  // Keys, then values.
    // The stages of queries and of the output's gradient, then what is handed on and staged.
    char moving[kStages * 2 * kRowBytes + kHandedStages * kHandedBytes + kStagedBytes];
    float offsets[kStages][kRows], deltas[kStages][kRows], peaks[kStages][kGeneral ? kRows : 4];
    PipelineBarriers barriers[3];
    KeyStep steps[kStepSlots];
    KeyTile tiles[2][kKeyStages];  // By phase, since one is written before its stage is free.
    KeyTile walked;                // The streaming warp's own, for which it has no registers.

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
  };
};

struct KeyRings {
  Pipeline held, streamed, handed;
};

}  // namespace hpc::attention::sm90
