"""PyTorch's BlockMask, made to behave alike on every supported version of PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask
from torch.nn.attention.flex_attention import noop_mask

from .._builtin import checked_int
from . import picture
from .states import HIDDEN, Lists, Pair, as_lists, block_count, tabulate

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_TRANSPOSES = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")
_HINTS = ("dq_write_order", "dq_write_order_full", "dq_kv_order")


def block_sizes(size: int | Pair) -> Pair:
    rows, columns = size if isinstance(size, (tuple, list)) else (size, size)
    return checked_int("BLOCK_SIZE", rows, 1), checked_int("BLOCK_SIZE", columns, 1)


def lists_of(mask: TorchBlockMask) -> Lists:
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def _lost_by_slicing(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    raise RuntimeError(
        "a sliced BlockMask has no mask_mod, because its indices restart at 0; "
        "assign one that adds the slice's offsets and calls the original BlockMask's mask_mod"
    )


class _AdmitsTorchMasks(type):
    """Code that tests `isinstance(x, BlockMask)` also gets masks from libraries that import PyTorch's class."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return (TorchBlockMask if cls is BlockMask else cls) in subclass.__mro__

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls)


class BlockMask(TorchBlockMask, metaclass=_AdmitsTorchMasks):
    """A pair is visible if its block is listed as full, or is listed as partial and `mask_mod` is true."""

    def __init__(
        self,
        seq_lengths: Pair,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None,
        full_kv_indices: Tensor | None,
        q_num_blocks: Tensor | None,
        q_indices: Tensor | None,
        full_q_num_blocks: Tensor | None,
        full_q_indices: Tensor | None,
        BLOCK_SIZE: Pair = (128, 128),
        mask_mod: Callable[..., Tensor] = noop_mask,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | None = None,
        dq_kv_order_spt: bool | None = None,
    ) -> None:
        lists = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        transposes = (q_num_blocks, q_indices, full_q_num_blocks, full_q_indices)
        super().__init__(seq_lengths, *lists, *transposes, BLOCK_SIZE, mask_mod)
        self.dq_write_order, self.dq_write_order_full = dq_write_order, dq_write_order_full
        self.dq_kv_order, self.dq_kv_order_spt = dq_kv_order, dq_kv_order_spt

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: int | Pair = 128,
        mask_mod: Callable[..., Tensor] | None = None,
        seq_lengths: Pair | None = None,
        compute_q_blocks: bool = True,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | bool | None = None,
    ) -> "BlockMask":
        """A mask from each row's lists of blocks. Only PyTorch's own backward pass needs `compute_q_blocks`."""
        if kv_indices.dim() < 2:
            raise RuntimeError(f"BlockMask: kv_indices needs 2 dimensions or more, not shape {list(kv_indices.shape)}")
        size = block_sizes(BLOCK_SIZE)
        if seq_lengths is None:
            seq_lengths = (kv_indices.shape[-2] * size[0], kv_indices.shape[-1] * size[1])
        lists = (kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices)
        mask = cls(seq_lengths, *lists, None, None, None, None, size, noop_mask if mask_mod is None else mask_mod)
        if compute_q_blocks:
            transposes = as_lists(mask._states().mT, full_kv_indices is not None)
            mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices = transposes
        mask.dq_write_order, mask.dq_write_order_full = dq_write_order, dq_write_order_full
        if isinstance(dq_kv_order, Tensor):
            mask.dq_kv_order = dq_kv_order
        else:
            mask.dq_kv_order_spt = dq_kv_order
        return mask

    def _states(self) -> Tensor:
        columns = block_count(self.seq_lengths[1], self.BLOCK_SIZE[1])
        return tabulate(lists_of(self), columns)[0].view(*self.kv_num_blocks.shape, columns)

    def _derive(self, lists: Lists, mask_mod: Callable[..., Tensor], lengths: Pair) -> "BlockMask":
        transposed = self.q_indices is not None
        order = self.dq_kv_order_spt
        return self.from_kv_blocks(*lists, self.BLOCK_SIZE, mask_mod, lengths, transposed, dq_kv_order=order)

    def __getitem__(self, index: Any) -> "BlockMask":
        """Selects batch items, heads and rows of blocks. The result needs a new `mask_mod`."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) > 3:
            raise IndexError("a BlockMask takes at most three indices: the batch, the head and the row of blocks")
        lists: Any = lists_of(self)
        length, size = self.seq_lengths[0], self.BLOCK_SIZE[0]
        for dim, item in enumerate(items):
            places = range(self.kv_num_blocks.shape[dim])
            if isinstance(item, int):
                item = slice(places[item], places[item] + 1)
            elif not isinstance(item, slice):
                item = torch.atleast_1d(torch.as_tensor(item))
            lists = tuple(None if x is None else x[(*[slice(None)] * dim, item)] for x in lists)
            if dim == 2 and isinstance(item, slice):
                length = sum(max(0, min(size, length - row * size)) for row in places[item])
            elif dim == 2:
                length = lists[0].shape[2] * size
        return self._derive(lists, _lost_by_slicing, (length, self.seq_lengths[1]))

    def _adjust(self, new_q_len: int, new_kv_len: int) -> "BlockMask":
        """Crops the mask to its top left corner."""
        states = self._states()
        rows, columns = block_count(new_q_len, self.BLOCK_SIZE[0]), block_count(new_kv_len, self.BLOCK_SIZE[1])
        if rows > states.shape[-2] or columns > states.shape[-1]:
            raise ValueError(f"BlockMask: cannot crop lengths {self.seq_lengths} to {(new_q_len, new_kv_len)}")
        lists = as_lists(states[..., :rows, :columns], self.full_kv_indices is not None)
        return self._derive(lists, self.mask_mod, (new_q_len, new_kv_len))

    def to(self, device: torch.device | str) -> "BlockMask":
        """A new mask with its lists on the device. The tensors that `mask_mod` captures stay where they are."""
        fields = {name: getattr(self, name) for name in (*_LISTS, *_TRANSPOSES, *_HINTS)}
        moved: dict[str, Any] = {name: None if x is None else x.to(device) for name, x in fields.items()}
        moved.update(BLOCK_SIZE=self.BLOCK_SIZE, mask_mod=self.mask_mod, dq_kv_order_spt=self.dq_kv_order_spt)
        return type(self)(self.seq_lengths, **moved)

    def to_dense(self) -> Tensor:
        """1 for each block that is listed, as partial or as full, and 0 for the others."""
        return (self._states() != HIDDEN).int()

    def sparsity(self) -> float:
        """The percentage of blocks in neither list."""
        states = self._states()
        return 100 * int((states == HIDDEN).sum()) / max(1, states.numel())

    def _repr_png_(self) -> bytes | None:
        """The picture that a notebook shows."""
        states = self._states()
        return picture.png(states) if states.numel() else None
