"""Multi-head attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hpc_ops.attention import scaled_dot_product_attention
from hpc_ops.elementwise import dropout
from hpc_ops.gemm import baddbmm, bmm, linear
from hpc_ops.probability import softmax
from hpc_ops.runtime.errors import bad_argument
from hpc_ops.runtime.routing import announce_reference

__all__ = ["MultiheadAttention"]

_OP = "nn.MultiheadAttention"


class MultiheadAttention(torch.nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`.

    With `need_weights=False` the scores never reach memory, which is much the faster.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested or key.is_nested or value.is_nested:
            announce_reference(_OP, "a tensor is nested", (query, key, value))
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *options)
        _check_inputs(self, query, key, value)
        is_batched = query.dim() == 3
        length_first = is_batched and not self.batch_first
        q, k, v = (
            _split_heads(projected, self.num_heads, length_first)
            for projected in _projected(self, query, key, value)
        )
        _check_masks(attn_mask, key_padding_mask, is_causal, is_batched, q, k)

        # As in torch, the hint stands in for the mask where nothing else needs one.
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = _merged(None if is_causal else attn_mask, key_padding_mask, q)
        k, v, mask = _with_extra_keys(self, k, v, mask)
        dropout_p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            out, weights = _attend_with_weights(q, k, v, mask, dropout_p)
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights.squeeze(0)
        else:
            if mask is not None and mask.dtype == torch.bool:
                mask = ~mask
            out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)

        out = (out.permute(2, 0, 1, 3) if length_first else out.transpose(1, 2)).flatten(2)
        out = out if is_batched else out.squeeze(0)
        return linear(out, self.out_proj.weight, self.out_proj.bias), weights


def _check_inputs(module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> None:
    """The kinds of error here and in `_check_masks` are torch's."""
    rank, batch = query.dim(), 0 if module.batch_first else 1
    if rank not in (2, 3) or query.shape[-1] != module.embed_dim:
        expected = f"have 2 or 3 dimensions, the last of size {module.embed_dim}"
        raise bad_argument(_OP, "query", expected, list(query.shape), AssertionError)
    if key.dim() != rank:
        raise bad_argument(_OP, "key", f"have {rank} dimensions", list(key.shape), AssertionError)
    if value.shape[:-1] != key.shape[:-1]:
        expected = f"have the leading sizes of `key`, {list(key.shape[:-1])}"
        raise bad_argument(_OP, "value", expected, list(value.shape), AssertionError)
    if rank == 3 and key.shape[batch] != query.shape[batch]:
        expected = f"have the batch size of `query`, {query.shape[batch]}"
        raise bad_argument(_OP, "key", expected, key.shape[batch])
    for name, tensor, width in (("key", key, module.kdim), ("value", value, module.vdim)):
        if tensor.shape[-1] != width:
            differ = module._qkv_same_embed_dim and key.shape != value.shape
            kind = AssertionError if differ else RuntimeError
            raise bad_argument(_OP, name, f"have {width} features", tensor.shape[-1], kind)


def _check_masks(
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    is_batched: bool,
    q: Tensor,
    k: Tensor,
) -> None:
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    for name, tensor in (("attn_mask", mask), ("key_padding_mask", padding)):
        if tensor is not None and tensor.dtype != torch.bool and not tensor.is_floating_point():
            expected = "be boolean or floating-point"
            raise bad_argument(_OP, name, expected, tensor.dtype, AssertionError)
    shape: tuple[int, ...] = (batch, keys) if is_batched else (keys,)
    if padding is not None and padding.shape != shape:
        expected, got = f"have shape {list(shape)}", list(padding.shape)
        raise bad_argument(_OP, "key_padding_mask", expected, got, AssertionError)
    if mask is None:
        if is_causal:
            raise bad_argument(_OP, "attn_mask", "be given with the hint `is_causal`", None)
        return
    shape = batch * heads, queries, keys
    if mask.shape != (shape[1:] if mask.dim() == 2 else shape):
        kind = RuntimeError if mask.dim() in (2, 2 + is_batched) else AssertionError
        expected = f"have shape {list(shape[1:])} or {list(shape)}"
        raise bad_argument(_OP, "attn_mask", expected, list(mask.shape), kind)


def _projected(
    module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, ...]:
    """One product for each distinct input."""
    weight, bias, width = module.in_proj_weight, module.in_proj_bias, module.embed_dim
    is_packed = module._qkv_same_embed_dim
    if is_packed and query is key and key is value:
        return linear(query, weight, bias).chunk(3, -1)
    if is_packed and key is value:
        weights = weight.split([width, 2 * width])
        biases = (None, None) if bias is None else bias.split([width, 2 * width])
        q = linear(query, weights[0], biases[0])
        return q, *linear(key, weights[1], biases[1]).chunk(2, -1)
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights = weight.chunk(3) if is_packed else separate
    thirds = (None,) * 3 if bias is None else bias.chunk(3)
    return tuple(linear(*each) for each in zip((query, key, value), weights, thirds, strict=True))


def _split_heads(projected: Tensor, heads: int, length_first: bool) -> Tensor:
    """A view of shape [batch, heads, length, size]."""
    split = projected.view(*projected.shape[:-1], heads, projected.shape[-1] // heads)
    if split.dim() == 3:
        split = split.unsqueeze(0)
    return split.permute(1, 2, 0, 3) if length_first else split.transpose(1, 2)


def _merged(mask: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
    """One mask that broadcasts to the scores. A boolean one is True where a key is hidden."""
    if mask is not None and mask.dim() == 3:
        mask = mask.unflatten(0, q.shape[:2])
    if padding is not None:
        padding = padding[..., None, None, :]
    if mask is None or padding is None:
        return padding if mask is None else mask
    if mask.dtype == padding.dtype == torch.bool:
        return mask | padding
    return _additive(mask, q) + _additive(padding, q)


def _additive(mask: Tensor, q: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return q.new_zeros(mask.shape).masked_fill(mask, -math.inf)


def _with_extra_keys(
    module: MultiheadAttention, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Appends the learned key and the key of zeros, which no mask hides."""
    keys = k.shape[2]
    if module.bias_k is not None and module.bias_v is not None:
        shape = module.num_heads, 1, module.head_dim
        k, v = (
            torch.cat([heads, extra.to(heads.dtype).view(shape).expand(heads.shape[0], *shape)], 2)
            for heads, extra in ((k, module.bias_k), (v, module.bias_v))
        )
    if module.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    if mask is not None and k.shape[2] != keys:
        mask = F.pad(mask, (0, k.shape[2] - keys))
    return k, v, mask


def _attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float
) -> tuple[Tensor, Tensor]:
    planes = q.shape[:2]
    q, k, v = (heads.flatten(0, 1) for heads in (q * q.shape[3] ** -0.5, k, v))
    if mask is None:
        scores = bmm(q, k.mT)
    else:
        bias = _additive(mask, q).to(q.dtype)
        if bias.dim() == 4:
            bias = bias.expand(*planes, -1, -1).flatten(0, 1)
        scores = baddbmm(bias, q, k.mT)
    weights = softmax(scores, -1)
    if dropout_p:
        weights = dropout(weights, dropout_p)
    return bmm(weights, v).unflatten(0, planes), weights.unflatten(0, planes)
