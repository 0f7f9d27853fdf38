"""Draws tables of block states."""

import struct
import zlib

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d, pad

from .states import PARTIAL

SIDE = 512
"""Pixels along the longer side of one table."""
MOST_PANELS = 4
_MARGIN, _FRAME = 4, 3
_PALETTE = bytes.fromhex("ffffff" + "8fb8e0" + "1f4e8c" + "909090")  # hidden, partial, full, frame


def text(states: Tensor, ascii_only: bool) -> str:
    """One table, at two characters per block so that blocks look square."""
    glyphs = (" .", "++", "##") if ascii_only else (" ·", "░░", "██")
    return "\n".join("".join(glyphs[state] for state in row) for row in states.tolist())


def png(states: Tensor) -> bytes:
    """The first few tables of [..., rows, columns], side by side."""
    tables = states.reshape(-1, *states.shape[-2:])[:MOST_PANELS].cpu()
    pixels = torch.cat(list(pad(_resized(tables), [_MARGIN] * 4, value=_FRAME)), dim=1)
    lines = bytes(pad(pixels, [1, 0]).flatten().tolist())  # each line starts with its filter, which is none
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 3, 0, 0, 0)
    chunks = (b"IHDR" + header, b"PLTE" + _PALETTE, b"IDAT" + zlib.compress(lines), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _resized(tables: Tensor) -> Tensor:
    longer = max(tables.shape[1:])
    if longer <= SIDE:
        return tables.repeat_interleave(SIDE // longer, 1).repeat_interleave(SIDE // longer, 2)
    # A pixel that covers several blocks is partial unless they all agree, so thin features stay in sight.
    rows, columns = (max(1, size * SIDE // longer) for size in tables.shape[1:])
    highest, lowest = (sign * adaptive_max_pool2d(sign * tables.float(), (rows, columns)) for sign in (1, -1))
    return torch.where(highest == lowest, highest, PARTIAL).to(torch.uint8)
