#include <cutlass/fast_math.h>

#include <algorithm>
#include <bit>

#include "core/launch.cuh"
#include "core/rows.h"
#include "device/unaligned.cuh"
#include "gemm/repack.h"

namespace hpc {
namespace {

constexpr int kCopies = 3;
constexpr int kThreads = 256;
constexpr int kThreadPacks = 4;
constexpr int kPatchBits = std::countr_zero(unsigned{kThreads * kThreadPacks});
constexpr int kPackBytes = sizeof(uint4);

// A block writes a patch of the target: 2^pack_bits packs of each of its lines.
struct PlannedCopy {
  Copy copy;
  int64_t first_block;
  const char* source_end;
  cutlass::FastDivmod patches_across, group_lines;
  int lines, line_packs, pack_bits;
  // Neighbouring lanes take 2^turn_bits lines, where those are what is adjacent in the source.
  int turn_bits;
};

struct Plan {
  PlannedCopy copies[kCopies];
};

// One pack of the target.
struct Task {
  const char* source;
  uint4* target;  // Null outside the copy.
  int count;      // Of elements that are not padding.
};

__device__ __forceinline__ Task task_of(const PlannedCopy& planned, int index) {
  const Lines& lines = planned.copy.lines;
  const int turn = planned.turn_bits, across = planned.pack_bits;
  int patch_column, line_in_group;
  const int patch_row =
      planned.patches_across.divmod(patch_column, blockIdx.x - planned.first_block);
  const int line = patch_row * (kThreads * kThreadPacks >> across) +
                   (index >> (turn + across) << turn) + (index & ((1 << turn) - 1));
  const int pack = (patch_column << across) + (index >> turn & ((1 << across) - 1));
  if (line >= planned.lines || pack >= planned.line_packs) return {};
  const int group = planned.group_lines.divmod(line_in_group, line);
  const int pack_size = kPackBytes >> lines.element_bytes / 2, first = pack * pack_size;
  const int64_t offset =
      group * lines.group_stride + line_in_group * lines.stride + first * lines.step;
  return {static_cast<const char*>(planned.copy.source) + offset * lines.element_bytes,
          static_cast<uint4*>(planned.copy.target) + int64_t{line} * planned.line_packs + pack,
          min(lines.length - first, pack_size)};
}

__device__ __forceinline__ void store(const Task& task, const uint32_t (&words)[4]) {
  // The compiler would split a plain store in four.
  if (task.target) __stwb(task.target, {words[0], words[1], words[2], words[3]});
}

__device__ __forceinline__ void shift(const Task (&tasks)[kThreadPacks], int element_bytes) {
  UnalignedPack<uint8_t, kPackBytes> loaded[kThreadPacks];
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) {
    const auto* source = reinterpret_cast<const uint8_t*>(tasks[i].source);
    if (tasks[i].count > 0) loaded[i].load(source, tasks[i].count * element_bytes);
  }
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) {
    auto pack = bits_as<Pack<uint32_t>>(loaded[i].get());
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int bits = 8 * max(tasks[i].count * element_bytes - 4 * word, 0);
      pack.words[word] &= __funnelshift_lc(~0u, 0, bits);
    }
    store(tasks[i], pack.words);
  }
}

template <class Bits>
__device__ __forceinline__ void gather(const Task (&tasks)[kThreadPacks], int64_t step) {
  constexpr int kInWord = 4 / sizeof(Bits);
  uint32_t words[kThreadPacks][4] = {};
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) {
    const auto* source = reinterpret_cast<const Bits*>(tasks[i].source);
#pragma unroll
    for (int j = 0; j < kPackSize<Bits>; ++j) {
      const uint32_t bits = j < tasks[i].count ? source[j * step] : 0;
      words[i][j / kInWord] |= bits << j % kInWord * 8 * sizeof(Bits);
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) store(tasks[i], words[i]);
}

__global__ void __launch_bounds__(kThreads, 4) repack_kernel(const __grid_constant__ Plan plan) {
  const PlannedCopy& planned = plan.copies[(blockIdx.x >= plan.copies[1].first_block) +
                                           (blockIdx.x >= plan.copies[2].first_block)];
  const Lines& lines = planned.copy.lines;
  Task tasks[kThreadPacks];
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) tasks[i] = task_of(planned, i * kThreads + threadIdx.x);
  await_prior_kernels();
  // An aligned pack could reach past the source's end, which is harmless but alarms checkers.
  bool at_end = false;
#pragma unroll
  for (const Task& task : tasks) {
    at_end |= task.count > 0 && task.source + 2 * kPackBytes > planned.source_end;
  }
  if (lines.step == 1 && !__any_sync(kFullWarp, at_end)) return shift(tasks, lines.element_bytes);
  if (lines.element_bytes == 4) return gather<uint32_t>(tasks, lines.step);
  if (lines.element_bytes == 2) return gather<uint16_t>(tasks, lines.step);
  gather<uint8_t>(tasks, lines.step);
}

}  // namespace

void repack(const Context& context, const RepackParams& params) {
  constexpr int kSectorBytes = 32;
  Plan plan{{{params.first}, {params.second}, {params.third}}};
  int64_t blocks = 0;
  for (PlannedCopy& planned : plan.copies) {
    const Lines& lines = planned.copy.lines;
    planned.first_block = blocks;
    if (lines.groups == 0) continue;
    const bool turns = lines.step > lines.stride && lines.step > 1 && lines.group_lines > 1;
    planned.lines = lines.groups * lines.group_lines;
    const int64_t last = (lines.groups - 1) * lines.group_stride +
                         (lines.group_lines - 1) * lines.stride + (lines.length - 1) * lines.step;
    planned.source_end =
        static_cast<const char*>(planned.copy.source) + (last + 1) * lines.element_bytes;
    planned.group_lines = lines.group_lines;
    planned.line_packs = lines.target_stride / (kPackBytes / lines.element_bytes);
    planned.turn_bits = turns ? std::countr_zero(unsigned(kSectorBytes / lines.element_bytes)) : 0;
    const int line_bits = std::max<int>(std::bit_width(planned.lines - 1u), planned.turn_bits);
    planned.pack_bits = std::min<int>(std::bit_width(planned.line_packs - 1u),
                                      std::max(turns ? 3 : 5, kPatchBits - line_bits));
    planned.patches_across = ceil_div(planned.line_packs, 1 << planned.pack_bits);
    blocks += int64_t{planned.patches_across.divisor} *
              ceil_div(planned.lines, kThreads * kThreadPacks >> planned.pack_bits);
  }
  launch<repack_kernel>(context, {blocks, kThreads}, plan);
}

}  // namespace hpc
