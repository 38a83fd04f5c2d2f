// What the producers and the consumers of a block share: its shape, its memory and its tiles.
#pragma once

#include "attention/schedule.cuh"
#include "attention/sm90/heads.cuh"
#include "attention/sm90/products.cuh"
#include "attention/softmax.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::attention::sm90 {

using hpc::sm90::Pipeline;
using hpc::sm90::PipelineBarriers;

struct ForwardArguments {
  HeadsMap q, k, v;
  AttentionCall call;
  Schedule schedule;
  Dropout dropout;
  int cluster;
};

// A tile of queries of one head. Past the block's last one, it has no queries.
struct alignas(16) QueryTile {
  Sequence sequence;
  int head, first;
};

// `kGeneral` adds masks, dropout, a cap and any scale. With `kHoldsQueries` they stay in registers,
// which spares shared memory a fifth of its traffic.
template <class Element, int kHeadDepth, int kTileRows, int kTileKeys, bool kIsGeneral,
          bool kHolds, int kPolynomial = 0>
struct ForwardShape {
  using T = Element;
  static constexpr int kDepth = kHeadDepth, kRows = kTileRows, kKeys = kTileKeys;
  static constexpr bool kGeneral = kIsGeneral, kHoldsQueries = kHolds;
  static constexpr int kPolynomialStep = kPolynomial;
  static constexpr int kGroups = kRows / 64, kConsumerWarps = 4 * kGroups;
  static constexpr int kThreads = (kConsumerWarps + 4) * kWarpSize;
  static constexpr int kProducerRegisters = kGroups == 2 && kGeneral ? 40 : kGroups == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 252 - kProducerRegisters / 2 : 160;

  static constexpr int kSlabs = ceil_div(kDepth, kSlabColumns);
  static constexpr int kQueryBytes = kSlabs * kRows * kBoxBytes;
  static constexpr int kKeyBytes = kSlabs * kKeys * kBoxBytes;
  static constexpr int kRoom = 226 * 1024;
  static constexpr int kQueryStages = !kHolds && 2 * kQueryBytes + 4 * kKeyBytes <= kRoom ? 2 : 1;
  static constexpr int kStages = std::min((kRoom - kQueryStages * kQueryBytes) / kKeyBytes / 2, 4);
  // A consumer reads a tile until it has freed the next one's stage.
  static constexpr int kTileSlots = 4;

  struct alignas(1024) Shared {
    char queries[kQueryStages][kQueryBytes];
    char keys[kStages][kKeyBytes];
    char values[kStages][kKeyBytes];
    PipelineBarriers barriers[3];
    QueryTile tiles[kTileSlots];
  };

  using Walk = TileWalk<kKeys, kGeneral>;

  static __device__ __forceinline__ Range rows_of(const QueryTile& tile) {
    return {tile.first, min(tile.first + kRows, tile.sequence.queries)};
  }

  static __device__ __forceinline__ auto states(const Scoring& scoring, const QueryTile& tile) {
    return [&](Range keys) {
      if (scoring.mask.kind == MaskKind::kNone) return kVisible;
      return state_of(scoring.mask, tile.sequence.batch, tile.head, rows_of(tile), keys);
    };
  }

  static __device__ __forceinline__ Walk walk(const Scoring& scoring, const QueryTile& tile) {
    const Range rows = rows_of(tile);
    return {tile.sequence.keys_seen(scoring.band, rows.begin, rows.end - 1), states(scoring, tile)};
  }
};

struct Pipelines {
  Pipeline queries, keys, values;
};

}  // namespace hpc::attention::sm90
