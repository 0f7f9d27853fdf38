"""States a BlockMask as an ordinary mask, whose loads the engine bounds like any others."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from .._native import ops
from ..tracing import Mask, Program, program_of
from ..tracing.kinds import BOOL, INT
from ..tracing.program import Builder
from .block_mask import lists_of
from .states import FULL, PARTIAL, block_count, tabulate

# The block size of PyTorch's stand-in for no mask, which fits any lengths.
_UNBOUNDED = 1 << 30
# Few enough to look through in Python, and enough to pay for bounding the mask twice.
_FEW_BLOCKS, _MANY_QUERIES = 64, 256
_EVERY_PAIR = Program("true")


def _block_rule(by_head: bool) -> str:
    """Program text that follows mask_mod's, so that a call traces nothing but the user's function.

    It takes the states and the reach, then the table's batch and heads and the two block sizes.
    """
    p = Builder()
    shown = p.emit("true", BOOL)
    states, reach = (p.emit("tensor int 4", INT) for _ in range(2))
    batch, heads, rows, columns = (p.emit("int", INT) for _ in range(4))
    # A mask that does not read `h` lets the kernel share keys between heads.
    head = p.apply("mod", INT, p.emit("h", INT), heads) if by_head else p.literal(0)
    row = (p.apply("mod", INT, p.emit("b", INT), batch), head, p.apply("floor_div", INT, p.emit("i", INT), rows))
    column = p.apply("floor_div", INT, p.emit("j", INT), columns)
    state = p.apply("load", INT, states, *row, column)
    full, partial = (p.apply("eq", BOOL, state, p.literal(kind)) for kind in (FULL, PARTIAL))
    visible = p.apply("or", BOOL, full, p.apply("and", BOOL, partial, shown))
    # A state bounds only its own block. The reach rules out long stretches of a row at once.
    first, end = (p.apply("load", INT, reach, *row, p.literal(side)) for side in (0, 1))
    in_reach = p.apply("and", BOOL, p.apply("ge", BOOL, column, first), p.apply("lt", BOOL, column, end))
    p.apply("and", BOOL, in_reach, visible)
    return ";".join(["", *p.instructions[1:]])


_ONE_HEAD, _BY_HEAD = _block_rule(False), _block_rule(True)


def mask_of(block_mask: BlockMask, query: Tensor, lengths: tuple[int, int]) -> Mask:
    """What `tilewright.attention` needs to see the same pairs, for queries and keys of these lengths."""
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"flex_attention: block_mask must be a BlockMask, not {type(block_mask).__name__}")
    rows, columns = block_mask.BLOCK_SIZE
    made_for = block_mask.seq_lengths
    if (made_for[0] != lengths[0] or made_for[1] != lengths[1]) and not rows == columns == _UNBOUNDED:
        raise RuntimeError(
            f"flex_attention: block_mask was created for lengths {tuple(made_for)}, but query and key have {lengths}; "
            "create a new one, or crop a larger one with block_mask._adjust(q_len, kv_len)"
        )
    if block_mask.kv_num_blocks.device != query.device:
        raise RuntimeError(
            f"flex_attention: block_mask is on {block_mask.kv_num_blocks.device}, but query is on {query.device}"
        )
    mask_mod = block_mask.mask_mod
    program = _EVERY_PAIR if mask_mod is noop_mask else program_of(mask_mod, Mask, query)
    text, captures, ints, floats = program
    if captures and torch.is_grad_enabled() and any(capture.requires_grad for capture in captures):
        raise AssertionError("flex_attention: mask_mod captures a tensor that requires grad; detach it")

    states, reach = tabulate(lists_of(block_mask), block_count(lengths[1], columns))
    batch, heads, listed_rows, _ = states.shape
    if listed_rows * rows < lengths[0]:
        raise RuntimeError(
            f"flex_attention: block_mask lists {listed_rows} rows of {rows} queries, but query has {lengths[0]}"
        )
    if _adds_nothing(states, program, query, (*lengths, rows, columns)):
        return Mask(_program_only, program)
    text += _ONE_HEAD if heads == 1 else _BY_HEAD
    return Mask(_program_only, Program(text, (*captures, states, reach), (*ints, batch, heads, rows, columns), floats))


def _adds_nothing(states: Tensor, program: Program, query: Tensor, grid: tuple[int, ...]) -> bool:
    """Whether mask_mod alone shows the same pairs and skips as many, which saves a tenth of a very sparse call."""
    if torch.compiler.is_compiling() or type(states) is not Tensor or not states.is_cpu:
        return False  # the answer would have to wait for the device
    batch, heads, rows, columns = states.shape
    if 0 < states.numel() <= _FEW_BLOCKS and states.tolist() == [[[[PARTIAL] * columns] * rows] * heads] * batch:
        return True
    if grid[0] < _MANY_QUERIES or rows != block_count(grid[0], grid[2]):
        return False
    return bool(ops.bounds_imply_blocks.default(states, *program, *grid, *query.shape[:2]))


def _program_only(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    raise RuntimeError("a BlockMask's program is made for one call of attention, and cannot be traced again")
