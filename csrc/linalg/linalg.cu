#include "core/dtype.h"
#include "linalg/team_kernels.cuh"
#include "linalg/thread_kernels.cuh"

namespace hpc::linalg {
namespace {

template <class T>
void run_as(const Context& context, const Params& params) {
  const Task task = params.problem.task;
  const Tiling& tiling = params.tiling;
  const bool solves = task >= Task::kSolve;
  const int64_t shares = solves ? (params.problem.sides + tiling.sides - 1) / tiling.sides : 1;
  const Work work{params, steps_of(task), shares, params.problem.batch * shares,
                  tiling.threads / tiling.team};
  const LaunchShape shape{(work.jobs + work.teams - 1) / work.teams, tiling.threads,
                          work.teams * tiling.footprint * int{sizeof(T)}};
  if (tiling.team == 1) {
    if (solves) return launch<thread_solve<T>>(context, shape, work);
    if (task == Task::kCholesky) return launch<thread_cholesky<T>>(context, shape, work);
    return launch<thread_lu<T>>(context, shape, work);
  }
  const auto launch_teams = [&]<int kTeam>() {
    if (task == Task::kSolve) return launch<team_solve<T, kTeam, true>>(context, shape, work);
    if (solves) return launch<team_solve<T, kTeam, false>>(context, shape, work);
    if (task == Task::kCholesky) return launch<team_cholesky<T, kTeam>>(context, shape, work);
    launch<team_lu<T, kTeam>>(context, shape, work);
  };
  if constexpr (std::is_same_v<T, float>) {
    dispatch_value<8, 16, 32, 64, 96, 128>(tiling.team, launch_teams);
  } else {
    launch_teams.template operator()<0>();
  }
}

}  // namespace

void run(const Context& context, const Params& params) {
  if (params.problem.scalar == Scalar::kFp32) return run_as<float>(context, params);
  if (params.problem.scalar == Scalar::kFp64) return run_as<double>(context, params);
  run_as<Complex>(context, params);
}

}  // namespace hpc::linalg
