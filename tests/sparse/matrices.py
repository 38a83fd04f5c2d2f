"""Seeded patterns for the unstructured products."""

import torch


def skewed_mask(rows, columns, density=0.05, device="cpu"):
    """With runs of empty rows at both ends and within, and two full rows."""
    mask = torch.rand(rows, columns, generator=torch.Generator().manual_seed(rows)) < density
    mask[: rows // 9] = mask[rows // 2 : rows * 2 // 3] = mask[rows - rows // 11 :] = False
    mask[rows // 3 : rows // 3 + 2] = True
    return mask.to(device)


def compressed(dense, layout=torch.sparse_csr, index_dtype=torch.int64):
    sparse = dense.to_sparse(layout=layout)
    if layout == torch.sparse_coo:
        return sparse
    by_rows = sparse if layout == torch.sparse_csr else sparse.t()
    indices = by_rows.crow_indices().to(index_dtype), by_rows.col_indices().to(index_dtype)
    return torch.sparse_compressed_tensor(
        *indices, sparse.values(), dense.shape, layout=layout, check_invariants=True
    )
