"""The sums of INT8 rows, by which a product corrects for zero points."""

import torch
from torch import Tensor

from hpc_ops.runtime.library import launch


def row_sums(device: int, data: Tensor, rows: int, k: int, stride: int) -> Tensor:
    sums = data.new_empty(rows, dtype=torch.int32)
    launch("code_sums", device, (data, stride), sums, rows, k)
    return sums
