// The persistent, warp-specialised block of every 16-bit product on Hopper. Producer warps fill a
// ring of stages, and one or two warpgroups multiply 64 rows of the tile each, while they drain the
// tile before it. What is multiplied is up to a job, which derives from `BlockShape` and adds:
//
//   Arguments, Shared         The kernel's parameter, and the job's own shared memory.
//   Work                      One tile. The block reads only its `steps` along K.
//   Job(arguments, shared)    Each thread has its own.
//   stages(), cluster_size()
//   prepare(producer)         For every thread, before the block's first barrier. `producer`
//                             counts the producer warps, and is negative in the others.
//   first(work), next(work)   Set the block's work, or return false. `first` awaits prior kernels.
//   produce(producer, ring)   For every thread of the producer warps. See `Ring::feed`.
//   with_majors(work, body)   Calls body<kAKMajor, kBKMajor>(). A third argument narrows the sum.
//   with_activation(body)     Calls body<kKind>(), for the epilogue's `drain`.
//   epilogue(warp)            A `WarpEpilogue`, or whatever has the members that `consume` calls.
//   finish(work, sum, epilogue, ring)   Takes the finished sum, as a rule by `capture`.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "core/activation.h"
#include "core/launch.cuh"
#include "tile/sm90/loader.cuh"
#include "tile/sm90/mma.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::sm90 {

// A stage holds 64 of K: A's tile, then B's. A job may hide the last five constants with its own.
template <class T, int kRows, int kColumns>
struct BlockShape {
  using Sum = Accumulator<T, kColumns>;
  static constexpr int kTileM = kRows, kTileN = kColumns;
  static constexpr int kConsumerWarps = kTileM / 16;
  static constexpr int kABytes = kTileM * kBoxBytes;
  static constexpr int kStageBytes = (kTileM + whole_squares(kTileN)) * kBoxBytes;
  // A wide sum needs the producers' registers, which only a whole warpgroup can give up.
  static constexpr bool kTradesRegisters = kTileM > 64 && kTileN > 128;

  static constexpr int kProducerWarps = 2;  // At most four, if registers are traded.
  static constexpr int kArrivals = 2;       // That make a stage full, besides its bytes.
  static constexpr int kProducerRegisters = 40;
  static constexpr bool kHasEmptySums = false;      // Whether work may have no steps.
  static constexpr bool kDrainsRaggedRows = false;  // Whether the epilogue has `drain_ragged`.
};

// The pipeline, with the memory of its stages.
template <int kStageBytes>
class Ring : public Pipeline {
 public:
  __device__ Ring(const Pipeline& pipeline, void* stages)
      : Pipeline(pipeline), start_(static_cast<char*>(stages)) {}

  __device__ __forceinline__ char* start() const { return start_; }
  __device__ __forceinline__ char* memory() const { return start_ + stage() * kStageBytes; }

  // A producer's whole life. `load(work)` fills the work's stages.
  template <class Job, class Load>
  __device__ __forceinline__ void feed(Job& job, Load load) {
    typename Job::Work work;
#pragma unroll 1
    for (bool found = job.first(work); found; found = job.next(work)) load(work);
    retire();
  }

  // Fills the next stages from `offset` on, with a `load` that `TileSource::stream` gave.
  template <class Load>
  __device__ __forceinline__ void fill(int offset, int bytes, int first_k, int steps, Load load) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, advance()) {
      load(memory() + offset, acquire(bytes), first_k + step * kSquareSide);
    }
  }

 private:
  char* const start_;
};

template <class Job>
struct Block {
  using JobRing = Ring<Job::kStageBytes>;
  static_assert(!Job::kTradesRegisters || Job::kProducerWarps <= 4);
  static constexpr int kThreads =
      (Job::kConsumerWarps + (Job::kTradesRegisters ? 4 : Job::kProducerWarps)) * kWarpSize;
  // Each of three warpgroups starts with 168.
  static constexpr int kConsumerRegisters = (3 * 168 - Job::kProducerRegisters) / 16 * 8;

  // The stages follow it. The planners in Python know the sizes.
  struct alignas(1024) Shared {
    typename Job::Shared job;
    PipelineBarriers barriers;
  };

  static constexpr int shared_bytes(int stages) {
    return sizeof(Shared) + stages * Job::kStageBytes;
  }

  static __device__ __forceinline__ void consume(Job& job, JobRing& ring, int warp) {
    typename Job::Sum sum;
    auto epilogue = job.epilogue(warp);
    const TileAddress a = TileAddress::of(ring.start()).offset(kSquareBytes, warp / 4);
    const TileAddress b = TileAddress::of(ring.start()).offset(Job::kABytes);
    typename Job::Work work{}, next;
    int step = 0;
    const auto take_step = [&]<bool kAKMajor, bool kBKMajor, int kWidth>(auto meanwhile) {
      ring.await_full();
      sum.template multiply<kAKMajor, kBKMajor, kWidth>(a.offset(Job::kStageBytes, ring.stage()),
                                                        b.offset(Job::kStageBytes, ring.stage()),
                                                        step > 0, meanwhile);
      sum.await_all_but_last();
      ring.release_previous(step > 0);
      ring.advance();
      ++step;
    };
    const auto step_and_drain =
        [&]<Activation kKind, bool kAKMajor, bool kBKMajor, int kWidth>(auto drain) {
          // An activation's arithmetic is more than a step hides, so it is spread over the whole
          // tile.
          int credit = 0;
#pragma unroll 1
          while (epilogue.is_pending() && step < work.steps) {
            credit += epilogue.kPieces;
            if (kKind == Activation::kNone || credit >= work.steps) {
              credit -= work.steps;
              take_step.template operator()<kAKMajor, kBKMajor, kWidth>(drain);
            } else {
              take_step.template operator()<kAKMajor, kBKMajor, kWidth>([](int) {});
            }
          }
        };
    if (!job.first(work)) return;
    for (;; step = 0) {
      epilogue.request_bias(work);
      if (epilogue.is_pending() && epilogue.has_whole_packs()) {
        job.with_majors(work, [&]<bool kAKMajor, bool kBKMajor, int kWidth = Job::kTileN>() {
          // To spare code, an activation is hidden only for a linear layer's usual layout.
          job.with_activation([&]<Activation kKind>() {
            if constexpr (kKind == Activation::kNone || (kAKMajor && kBKMajor)) {
              step_and_drain.template operator()<kKind, kAKMajor, kBKMajor, kWidth>(
                  [&](int phase) { epilogue.template drain<kKind>(phase); });
            }
          });
        });
      } else if constexpr (Job::kDrainsRaggedRows) {
        if (epilogue.is_pending() && !epilogue.activates()) {
          job.with_majors(work, [&]<bool kAKMajor, bool kBKMajor>() {
            step_and_drain.template operator()<Activation::kNone, kAKMajor, kBKMajor, Job::kTileN>(
                [&](int phase) { epilogue.drain_ragged(phase); });
          });
        }
      }
      epilogue.flush();
      epilogue.aim_at(work);
      const bool has_next = job.next(next);
      job.with_majors(work, [&]<bool kAKMajor, bool kBKMajor, int kWidth = Job::kTileN>() {
#pragma unroll 1
        while (step < work.steps)
          take_step.template operator()<kAKMajor, kBKMajor, kWidth>([](int) {});
      });
      sum.await_all();
      const bool is_empty = Job::kHasEmptySums && step == 0;
      ring.release_previous(!is_empty);
      if (is_empty) {
#pragma unroll
        for (float& value : sum.values) value = 0.0f;
      }
      job.finish(work, sum, epilogue, ring);
      if (!has_next) break;
      work = next;
    }
    epilogue.flush();
  }
};

template <class Job>
__global__ void __launch_bounds__(Block<Job>::kThreads, 1)
    block_kernel(const __grid_constant__ typename Job::Arguments arguments) {
  using Shared = typename Block<Job>::Shared;
  extern __shared__ __align__(1024) char block_shared[];
  // A shuffled value is known to be the same in the whole warp, and is kept rather than redone.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const uint32_t base = __shfl_sync(kFullWarp, cute::cast_smem_ptr_to_uint(block_shared), 0);
  auto& shared = *static_cast<Shared*>(__cvta_shared_to_generic(base));
  const int producer = warp - Job::kConsumerWarps;
  Job job(arguments, shared.job);
  job.prepare(producer);
  typename Block<Job>::JobRing ring({shared.barriers, job.stages(), job.cluster_size()},
                                    &shared + 1);
  ring.initialize(warp, Job::kArrivals, Job::kConsumerWarps);

  if (producer >= 0) {
    if constexpr (Job::kTradesRegisters) {
      cutlass::arch::warpgroup_reg_dealloc<Job::kProducerRegisters>();
    }
    job.produce(producer, ring);
  } else {
    if constexpr (Job::kTradesRegisters) {
      cutlass::arch::warpgroup_reg_alloc<Block<Job>::kConsumerRegisters>();
    }
    Block<Job>::consume(job, ring, warp);
  }
}

template <class Job>
void launch_blocks(const Context& context, int clusters, int cluster_size, int stages,
                   const typename Job::Arguments& arguments) {
  require(stages >= 2 && stages <= kMaxStages, "from 2 to 12 stages");
  launch<block_kernel<Job>>(context,
                            {clusters * cluster_size, Block<Job>::kThreads,
                             Block<Job>::shared_bytes(stages), cluster_size},
                            arguments);
}

}  // namespace hpc::sm90
