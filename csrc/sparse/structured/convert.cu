// A block takes one step of one slab, and a thread one row of one chunk.
#include "core/launch.cuh"
#include "core/rows.h"
#include "sparse/structured/dense_run.cuh"
#include "sparse/structured/layout.h"

namespace hpc::sparse24 {
namespace {

// Four bits name what a group keeps: two places, the lower one first. A pair's element counts as
// two halves.
template <class Bits, int kGroup>
struct Chunk {
  static constexpr bool kIsInt8 = sizeof(Bits) == 1;
  static constexpr int kGroups = kIsInt8 ? 8 : 4, kColumns = kGroups * kGroup, kKept = kGroup / 2;
  using Dense = DenseRun<Bits, kColumns>;
  using Kept = DenseRun<Bits, kColumns / 2>;
  using Places = std::conditional_t<kIsInt8, uint32_t, uint16_t>;

  // Among the `Places` of a step of a slab, where the tensor cores want this chunk's.
  static __device__ __forceinline__ int slot(int row, int chunk) {
    const int quad = row / 16 * 8 + row % 8, half = row / 8 % 2;
    if (kIsInt8) return chunk / 2 * kGroupThreads + quad * 4 + chunk % 2 * 2 + half;
    return (quad * 4 + chunk) * 2 + half;
  }

  static __device__ __forceinline__ int place(uint32_t places, int kept) {
    return kGroup == 2 ? places >> (4 * kept + 1) & 1 : places >> 2 * kept & 3;
  }

  // Of equal magnitudes, the earlier one is kept.
  static __device__ __forceinline__ uint32_t largest(const Dense& dense) {
    uint32_t places = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      uint32_t mask = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        int rank = 0;
#pragma unroll
        for (int j = 0; j < kGroup; ++j) {
          const uint32_t own = dense.magnitude(group * kGroup + i);
          const uint32_t other = dense.magnitude(group * kGroup + j);
          rank += j < i ? other >= own : other > own;
        }
        if (rank < kKept) mask |= (kGroup == 2 ? 3 : 1) << i * (4 / kGroup);
      }
      places |= ((__ffs(mask) - 1) | (31 - __clz(mask)) << 2) << 4 * group;
    }
    return places;
  }

  // The first column of the first group that holds too much, or -1.
  static __device__ __forceinline__ int fault(const Dense& dense) {
    int found = -1;
#pragma unroll
    for (int first = kColumns - kGroup; first >= 0; first -= kGroup) {
      int count = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) count += dense.magnitude(first + i) != 0;
      if (count > kKept) found = first;
    }
    return found;
  }

  static __device__ __forceinline__ Kept gathered(const Dense& dense, uint32_t places) {
    Kept kept{};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        kept.items[i] |= dense.items[i / kKept * kGroup + j] & -uint32_t{place(places, i) == j};
      }
    }
    return kept;
  }

  static __device__ __forceinline__ Dense expanded(const Kept& kept, uint32_t places) {
    Dense dense{};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        dense.items[i / kKept * kGroup + j] |= kept.items[i] & -uint32_t{place(places, i) == j};
      }
    }
    return dense;
  }
};

template <class Chunk>
__global__ void __launch_bounds__(kSlabRows* kChunks)
    convert_kernel(const __grid_constant__ ConvertParams params, unsigned steps, unsigned slabs) {
  using Dense = typename Chunk::Dense;
  using Kept = typename Chunk::Kept;
  const int step = blockIdx.x % steps, slab = blockIdx.x / steps % slabs;
  const int batch = blockIdx.x / steps / slabs;
  const int line = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
  const int row = slab * kSlabRows + line, column = (step * kChunks + chunk) * Chunk::kColumns;
  const int64_t first = ((int64_t{batch} * steps + step) * slabs + slab) * kChunks * kSlabRows;
  Kept* values = static_cast<Kept*>(params.values) + first + chunk * kSlabRows + line;
  auto* metadata =
      static_cast<typename Chunk::Places*>(params.metadata) + first + Chunk::slot(line, chunk);
  await_prior_kernels();
  if (params.move == Move::kExpand) {
    const Kept kept = *values;
    return Chunk::expanded(kept, *metadata).store(params, batch, row, column);
  }
  const Dense dense = Dense::load(params, batch, row, column);
  if (params.move == Move::kCheck) {
    const int fault = Chunk::fault(dense);
    if (fault < 0) return;
    const unsigned long long index = Dense::index(params, batch, row, column + fault);
    if (index < __ldcg(params.first_fault)) atomicMin(params.first_fault, index);
    return;
  }
  const uint32_t places = params.move == Move::kGather ? *metadata : Chunk::largest(dense);
  const Kept kept = Chunk::gathered(dense, places);
  if (params.move == Move::kPrune) {
    return Chunk::expanded(kept, places).store(params, batch, row, column);
  }
  kept.store_whole(values);
  if (params.move == Move::kCompress) *metadata = places;
}

}  // namespace

void convert(const Context& context, const ConvertParams& params) {
  dispatch_pattern(params, [&]<class Bits, int kGroup>() {
    using Chosen = Chunk<Bits, kGroup>;
    const unsigned steps = ceil_div(params.columns, kChunks * Chosen::kColumns);
    const unsigned slabs = ceil_div(params.rows, kSlabRows);
    launch<convert_kernel<Chosen>>(context,
                                   {int64_t{params.batch} * steps * slabs, kSlabRows * kChunks},
                                   params, steps, slabs);
  });
}

}  // namespace hpc::sparse24
