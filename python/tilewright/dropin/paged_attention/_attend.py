"""Attention of one query token per sequence to a paged cache."""

from torch import Tensor

from ... import scores
from ..._arguments import leading_arguments
from ..._autograd import differentiable_attention
from ..._builtin import checked_int
from ..._inference import wanting_grad
from ..._native import ops
from ...tracing import Mask, key_length
from ...tracing.templates import instantiate
from ._layouts import check_rank, pages, stored

_forward = ops.attention.default
# No flags, sinks, dropout, seed, offsets or starts.
_UP_TO_KEY_LENGTHS = (0, None, 0.0, None, None, None, None)


def _block_sparse(
    page: int, size: int, local: int, stride: int, first: int, group: int, step: int, *indices: Tensor
) -> Tensor:
    """Recent blocks and every `stride`-th one, shifted by `step` for each `group` of heads."""
    _, h, _, j = indices
    block = j // page * page // size
    return (block > (key_length() - 1) // size - local) | ((block + (h // group + first) * step + 1) % stride == 0)


def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """Fills `out` [N,Hq,D] from `query` [N,Hq,D]. `max_seq_len` sizes the original's scratch, and is not needed."""
    check_rank("query", query, ("sequences", "heads", "size"))
    keys, values, key_scale, value_scale = stored(*pages(key_cache, value_cache), kv_cache_dtype, k_scale, v_scale)
    count, heads, _ = query.shape
    _, key_heads, size, page_size = value_cache.shape
    if key_heads != num_kv_heads or page_size != block_size:
        raise ValueError(
            f"paged_attention: value_cache {list(value_cache.shape)} does not have "
            f"num_kv_heads={num_kv_heads} and block_size={block_size}"
        )
    shape = (count, heads, size)
    if out.shape != shape or out.dtype != query.dtype or out.device != query.device:
        raise ValueError(
            f"paged_attention: out must be {query.dtype} {list(shape)} on {query.device}, "
            f"not {out.dtype} {list(out.shape)} on {out.device}"
        )
    if alibi_slopes is not None and alibi_slopes.shape != (heads,):
        raise ValueError(f"paged_attention: alibi_slopes must be [{heads}], not {list(alibi_slopes.shape)}")
    mask = None
    if blocksparse_vert_stride > 1:
        span = checked_int("paged_attention: blocksparse_block_size", blocksparse_block_size, 1)
        step = blocksparse_head_sliding_step
        groups = heads if step >= 0 else num_kv_heads
        shift = (tp_rank * groups, max(1, heads // groups), abs(step))
        mask = instantiate(
            Mask, _block_sparse, block_size, span, blocksparse_local_blocks, blocksparse_vert_stride, *shift
        )
    score = None if alibi_slopes is None else scores.alibi(alibi_slopes)
    arguments = leading_arguments(query.unsqueeze(2), keys, values, mask, score, scale)
    # Straight to the operator, which makes up for the time that the views take.
    run = differentiable_attention if wanting_grad(query, keys, values, alibi_slopes) else _forward
    (result,) = run(*arguments, *_UP_TO_KEY_LENGTHS, seq_lens, block_tables, key_scale, value_scale, 0)
    out.copy_(result.squeeze(2))


def paged_attention_v2(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """The same as `paged_attention_v1`. The engine splits long keys by itself, and leaves the scratch untouched."""
    paged_attention_v1(
        *(out, query, key_cache, value_cache, num_kv_heads, scale, block_tables, seq_lens, block_size, max_seq_len),
        *(alibi_slopes, kv_cache_dtype, k_scale, v_scale, tp_rank, blocksparse_local_blocks),
        *(blocksparse_vert_stride, blocksparse_block_size, blocksparse_head_sliding_step),
    )
