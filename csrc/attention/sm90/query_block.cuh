// A block that holds a tile of queries and streams keys and values: its shape, memory and tiles.
#pragma once

#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/heads.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/roles.cuh"
#include "attention/sm90/staged_mask.cuh"

namespace hpc::attention::sm90 {

// A tile of queries of one head. Past the block's last one, it has no queries.
struct alignas(16) QueryTile {
  Sequence sequence;
  int head, first;
};

// `kGeneral` adds masks, dropout, a cap and any scale. `kHeld` counts the tensors whose rows go
// with the queries. `kBoxes` more stages, each 128 bytes of every row, bring the mask; without them
// it is read from global memory. A kernel's shape derives from this, and adds `Extra` arguments and
// `consume`.
template <class Element, int kHeadDepth, int kTileRows, int kTileKeys, bool kIsGeneral,
          int kTensors, int kBoxStages = 0>
struct QueryShape {
  using T = Element;
  static constexpr int kDepth = kHeadDepth, kRows = kTileRows, kKeys = kTileKeys, kHeld = kTensors;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kGroups = kRows / 64, kConsumerWarps = 4 * kGroups;
  static constexpr int kThreads = (kConsumerWarps + 4) * kWarpSize;
  static constexpr int kProducerRegisters = kGroups > 2 ? 32 : kGeneral ? 40 : 24;
  static constexpr int kConsumerRegisters = kGroups > 2 ? 160 : 252 - kProducerRegisters / 2;

  static constexpr int kSlabs = ceil_div(kDepth, kSlabColumns);
  static constexpr int kQueryBytes = kSlabs * kRows * kBoxBytes, kHeldBytes = kHeld * kQueryBytes;
  static constexpr int kKeyBytes = kSlabs * kKeys * kBoxBytes;
  static constexpr int kBoxes = kBoxStages, kRowBoxBytes = kRows * kBoxBytes;
  static constexpr bool kStagesMask = kGeneral && kBoxes > 0;
  // Whether each tile's first boxes are the slabs of `Extra::opening`.
  static constexpr bool kOpensTiles = false;
  static constexpr int kRoom = kTileRoom - kBoxes * kRowBoxBytes;
  static constexpr int kQueryStages = 2 * kHeldBytes + 4 * kKeyBytes <= kRoom ? 2 : 1;
  static constexpr int kStages = std::min((kRoom - kQueryStages * kHeldBytes) / kKeyBytes / 2, 4);
  // A consumer reads a tile after freeing the next one's stage, and a producer writes ahead of its
  // wait.
  static constexpr int kTileSlots = 8;

  struct alignas(1024) Shared {
    char held[kQueryStages][kHeld][kQueryBytes];
    char keys[kStages][kKeyBytes];
    char values[kStages * kKeyBytes + kBoxes * kRowBoxBytes];  // Then the boxes.
    PipelineBarriers barriers[4];
    QueryTile tiles[kTileSlots];

    __device__ __forceinline__ char* boxes() { return values + kStages * kKeyBytes; }
  };

  using Walk = TileWalk<kKeys, kGeneral>;

  static __device__ __forceinline__ Range rows_of(const QueryTile& tile) {
    return {tile.first, min(tile.first + kRows, tile.sequence.queries)};
  }

  static __device__ __forceinline__ auto states(const Scoring& scoring, const QueryTile& tile) {
    return [&](Range keys) {
      return state_of(scoring.mask, tile.sequence.batch, tile.head, rows_of(tile), keys);
    };
  }

  static __device__ __forceinline__ Walk walk(const Scoring& scoring, const QueryTile& tile) {
    const Range rows = rows_of(tile);
    return {tile.sequence.keys_seen(scoring.band, rows.begin, rows.end - 1), states(scoring, tile)};
  }
};

template <class Shape>
struct QueryArguments {
  HeadsMap held[Shape::kHeld], k, v;
  MaskSource mask;
  AttentionCall call;
  Schedule schedule;
  Dropout dropout;
  int cluster;
  typename Shape::Extra extra;
};

struct QueryRings {
  Pipeline held, keys, values, boxes;
};

// A consumer warp's view of the block: its place in the tiles and in the keys, and its operands.
template <class Shape>
class QueryCursor {
  using T = typename Shape::T;

 public:
  const QueryArguments<Shape>& arguments;
  typename Shape::Shared& shared;
  QueryRings& rings;
  const int warp;

  __device__ QueryCursor(const QueryArguments<Shape>& arguments, typename Shape::Shared& shared,
                         QueryRings& rings, int warp)
      : arguments(arguments), shared(shared), rings(rings), warp(warp) {}

  __device__ __forceinline__ const QueryTile& tile(int back = 0) const {
    return shared.tiles[(index_ - back) % Shape::kTileSlots];
  }

  __device__ __forceinline__ bool open_next_tile() {
    ++index_;
    rings.held.await_full();
    const QueryTile own = tile();
    if (uniform(own.sequence.queries) == 0) return false;
    walk_ = Shape::walk(arguments.call.scoring, own);
    const int row = own.first + 16 * warp;
    clear_ = own.sequence.keys_seen(arguments.call.scoring.band, row + 15, row);
    clear_.end -= Shape::kKeys;
    return true;
  }

  __device__ __forceinline__ ScorePlace place() const {
    return {tile().head, tile().first + 16 * warp, key_};
  }

  // Takes the next keys, to which `place` and `make_scores` then refer. Returns whether more
  // follow.
  __device__ __forceinline__ bool step() {
    key_ = walk_.position(), is_altered_ = walk_.is_altered();
    return walk_.advance(Shape::states(arguments.call.scoring, tile()));
  }

  // What `make_scores` leaves to the exponential.
  __device__ __forceinline__ float score_unit() const {
    const Scoring& scoring = arguments.call.scoring;
    return !Shape::kGeneral || (Shape::kStagesMask && scoring.scales_late()) ? scoring.scale : 1.0f;
  }

  __device__ __forceinline__ void make_scores(float (&products)[Shape::kKeys / 2]) const {
    const Scoring& scoring = arguments.call.scoring;
    const bool is_masked = is_altered_ && scoring.mask.exists();
    if constexpr (Shape::kStagesMask) {
      scale_before_mask<T>(products, scoring, is_masked);
      if (is_masked) {
        take_mask<T, Shape::kRowBoxBytes>(products, scoring, arguments.mask, rings.boxes,
                                          shared.boxes(), 16 * warp);
      }
    } else if constexpr (Shape::kGeneral) {
      scale_and_cap<T>(products, scoring);
      if (is_masked) add_mask<T>(products, scoring.mask, tile().sequence, place());
    }
    if (key_ < clear_.begin || key_ > clear_.end) {
      hide_outside_band(products, scoring.band, tile().sequence, place());
    }
  }

  // The warpgroup's rows of a held tensor.
  __device__ __forceinline__ Operand<Shape::kRows, false> held(int tensor) const {
    const auto first = Operand<Shape::kRows, false>::at(shared.held[0][tensor]);
    return first.moved(64 * kBoxBytes, warp / 4)
        .moved(Shape::kHeldBytes, Shape::kQueryStages > 1 ? rings.held.stage() : 0);
  }

  template <bool kSumsRows>
  __device__ __forceinline__ Operand<Shape::kKeys, kSumsRows> keys() const {
    return Operand<Shape::kKeys, kSumsRows>::at(shared.keys)
        .moved(Shape::kKeyBytes, rings.keys.stage());
  }

  template <bool kSumsRows>
  __device__ __forceinline__ Operand<Shape::kKeys, kSumsRows> values() const {
    return Operand<Shape::kKeys, kSumsRows>::at(shared.values)
        .moved(Shape::kKeyBytes, rings.values.stage());
  }

 private:
  unsigned index_ = ~0u;
  typename Shape::Walk walk_;
  Range clear_;  // The first and last positions of the walk at which the band hides nothing.
  int key_;
  bool is_altered_;
};

}  // namespace hpc::attention::sm90
