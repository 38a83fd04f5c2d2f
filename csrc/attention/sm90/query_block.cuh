// A block that holds a tile of queries and streams keys and values: its shape, memory and tiles.
#pragma once

#include "attention/schedule.cuh"
#include "attention/scores.cuh"
#include "attention/sm90/heads.cuh"
#include "attention/sm90/products.cuh"
#include "attention/sm90/roles.cuh"

namespace hpc::attention::sm90 {

// A tile of queries of one head. Past the block's last one, it has no queries.
struct alignas(16) QueryTile {
  Sequence sequence;
  int head, first;
};

// `kGeneral` adds masks, dropout, a cap and any scale. `kHeld` counts the tensors whose rows go
// with the queries. A kernel's shape derives from this, and adds `Extra` arguments and `consume`.
template <class Element, int kHeadDepth, int kTileRows, int kTileKeys, bool kIsGeneral,
          int kTensors>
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
  static constexpr int kQueryStages = 2 * kHeldBytes + 4 * kKeyBytes <= kTileRoom ? 2 : 1;
  static constexpr int kStages =
      std::min((kTileRoom - kQueryStages * kHeldBytes) / kKeyBytes / 2, 4);
  // A consumer reads a tile after freeing the next one's stage, and a producer writes ahead of its
  // wait.
  static constexpr int kTileSlots = 8;

  struct alignas(1024) Shared {
    char held[kQueryStages][kHeld][kQueryBytes];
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
  AttentionCall call;
  Schedule schedule;
  Dropout dropout;
  int cluster;
  typename Shape::Extra extra;
};

struct QueryRings {
  Pipeline held, keys, values;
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

  // A plain kernel leaves the scale to the exponential.
  __device__ __forceinline__ float score_unit() const {
    return Shape::kGeneral ? 1.0f : arguments.call.scoring.scale;
  }

  __device__ __forceinline__ void make_scores(float (&products)[Shape::kKeys / 2]) const {
    const Scoring& scoring = arguments.call.scoring;
    if constexpr (Shape::kGeneral) {
      scale_and_cap<T>(products, scoring);
      if (is_altered_ && scoring.mask.kind != MaskKind::kNone) {
        add_mask<T>(products, scoring.mask, tile().sequence, place());
      }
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
