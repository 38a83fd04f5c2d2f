#pragma once

#include "probability/column_kernel.cuh"
#include "probability/row_kernel.cuh"

namespace hpc::probability {

// `kPackChoices` are the values of RowTiling::packs to compile for.
template <int... kPackChoices, class Operation>
void run(const Context& context, const Operation& operation, const Layout& layout,
         void* workspace) {
  if (layout.by_rows()) {
    run_on_rows<kPackChoices...>(context, operation, layout.rows, workspace);
  } else {
    run_on_columns(context, operation, layout.columns, workspace);
  }
}

}  // namespace hpc::probability
