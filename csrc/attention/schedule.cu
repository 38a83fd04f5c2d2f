#include <cub/block/block_scan.cuh>

#include "attention/schedule.h"
#include "attention/sequence.cuh"
#include "core/launch.cuh"
#include "core/rows.h"

namespace hpc::attention {
namespace {

constexpr int kThreads = 1024;  // And classes of cost.
constexpr int kLanes = 16;      // That share a sequence.

// Fine for short pieces and coarse for long ones. The first class is the costliest.
__device__ int cost_class(Range range) {
  const int steps = ceil_div(max(range.end - range.begin, 0), 64);
  return kThreads - 1 - min(steps < 512 ? steps : 496 + steps / 32, kThreads - 1);
}

// A counting sort in one block. The order within a class varies, which changes no result.
__global__ void __launch_bounds__(kThreads)
    list_pieces_kernel(AttentionSize size, Offsets offsets, Band band, Cut cut, PieceEntry* table) {
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ unsigned places[kThreads];
  const auto for_each_piece = [&](auto visit) {
    for (int index = int(threadIdx.x / kLanes) - 1; index <= size.batch;
         index += kThreads / kLanes) {
      Sequence sequence = Sequence::packed(size, offsets, index);
      if (index < 0 || index == size.batch) (cut.of_keys ? sequence.queries : sequence.keys) = 0;
      const int length = cut.of_keys ? sequence.keys : sequence.queries;
      for (int first = threadIdx.x % kLanes * cut.length; first < length;
           first += kLanes * cut.length) {
        const int last = min(first + cut.length, length) - 1;
        const Range partners = cut.of_keys ? sequence.queries_seeing(band, first, last)
                                           : sequence.keys_seen(band, first, last);
        visit(sequence, first, atomicAdd(&places[cost_class(partners)], 1));
      }
    }
  };
  places[threadIdx.x] = 0;
  await_prior_kernels();
  __syncthreads();
  for_each_piece([](const Sequence&, int, unsigned) {});
  __syncthreads();
  unsigned count;
  Scan(scan).ExclusiveSum(places[threadIdx.x], places[threadIdx.x], count);
  __syncthreads();
  // Only offsets that go backward make more.
  const unsigned room = (cut.of_keys ? size.keys : size.queries) / cut.length + size.batch + 2;
  if (threadIdx.x == 0) table->first = min(count, room);
  for_each_piece([&](const Sequence& s, int first, unsigned place) {
    if (place < room) table[1 + place] = {s.query_start, s.queries, s.key_start, s.keys, first};
  });
}

}  // namespace

void list_pieces(const Context& context, const AttentionCall& call, Cut cut, PieceEntry* table) {
  launch<list_pieces_kernel>(context, {1, kThreads}, call.size, call.offsets, call.scoring.band,
                             cut, table);
}

}  // namespace hpc::attention
