#pragma once

#include "probability/column_kernel.cuh"
#include "probability/row_kernel.cuh"
#include "probability/staged_kernel.cuh"

namespace hpc::probability {

// `kPackChoices` are the values of RowTiling::packs to compile for.
template <int... kPackChoices, class Operation>
void run(const Context& context, const Operation& operation, const Layout& layout,
         void* workspace) {
  if (layout.rows.rows > 0) {
    run_on_rows<kPackChoices...>(context, operation, layout.rows, layout.ahead, workspace);
  } else if (layout.staged.rows > 0) {
    run_staged(context, operation, layout.staged);
  } else {
    run_on_columns(context, operation, layout.columns, workspace);
  }
}

}  // namespace hpc::probability
