// Deals tiles of uneven cost to a persistent grid, with no counter.
//
// A lane is a head of a batch, or the few heads that a cluster takes together. Lanes are walked in
// sections whose operands fit L2, and a section's tiles in order of cost. Sections alternate
// between rising and falling, and each round is dealt against the one before, so the slopes cancel.
#pragma once

#include "attention/schedule.h"
#include "attention/sequence.cuh"
#include "core/rows.h"

namespace hpc::attention {

struct Tile {
  Sequence sequence;
  int lane;  // Within its batch.
  int first;
};

class Schedule {
 public:
  // For packed sequences this launches the kernel that fills `table`.
  Schedule(const Context& context, const AttentionCall& call, Cut cut, int lanes_per_batch,
           Dealing dealing, PieceEntry* table)
      : size_(call.size),
        cut_(cut),
        dealing_(dealing),
        table_(call.offsets.queries ? table : nullptr),
        lanes_per_batch_(lanes_per_batch),
        lanes_(lanes_per_batch * (table_ ? 1 : size_.batch)),
        pieces_(ceil_div(cut.of_keys ? size_.keys : size_.queries, cut.length)) {
    if (table_) list_pieces(context, call, cut, table);
  }

  // Returns false once the hand has no more. May read what the kernel before wrote.
  __device__ __forceinline__ bool deal(int hand, int round, Tile& tile) const {
    const unsigned pieces = table_ ? table_->first : pieces_;
    const unsigned unit = round * dealing_.hands + (round % 2 ? dealing_.hands - 1 - hand : hand);
    if (unit >= pieces * lanes_) return false;
    const unsigned section = unit / (dealing_.section * pieces);
    const unsigned first_lane = section * dealing_.section, in_section = unit - first_lane * pieces;
    const unsigned width = min(dealing_.section, lanes_ - first_lane);
    const unsigned lane = first_lane + in_section % width;
    // The last section falls, so that the cheapest tiles fill the end.
    const bool falls = ((lanes_ - 1) / dealing_.section - section) % 2 == 0;
    const int rank = falls ? in_section / width : pieces - 1 - in_section / width;
    if (table_) {
      const PieceEntry entry = table_[1 + rank];
      tile = {{0, entry.query_start, entry.queries, entry.key_start, entry.keys},
              int(lane),
              entry.first};
    } else {
      // Under a causal band the last queries and the first keys cost most.
      tile = {Sequence::whole(size_, lane / lanes_per_batch_), int(lane % lanes_per_batch_),
              int(cut_.of_keys ? rank : pieces - 1 - rank) * cut_.length};
    }
    return true;
  }

 private:
  AttentionSize size_;
  Cut cut_;
  Dealing dealing_;
  const PieceEntry* table_;
  unsigned lanes_per_batch_, lanes_, pieces_;
};

}  // namespace hpc::attention
