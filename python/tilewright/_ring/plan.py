"""What the processes agree on before any key moves: the sequence's chunks, and which of them see each other."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from .._native import ops
from ..flex.states import FULL, HIDDEN, block_count
from ..tracing import Program
from ..tracing.kinds import BOOL, FLOAT, INT
from ..tracing.program import Builder
from .layout import LAYOUTS, Chunk, chunks_of, held, place_in

_BLOCK = 128
_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_SHARED = (
    *("query's batch size", "query's heads", "query's head size", "key's batch size", "key's heads"),
    *("value's head size", "the dtype", "layout", "whether gradients are needed"),
)


class Piece(NamedTuple):
    """One call of the kernel."""

    queries: Chunk
    keys: Chunk
    mask: Program
    score: Program
    home: bool
    """Each query chunk has one home piece, which takes the sinks and is run even if hidden."""


class Plan:
    """Making one is a collective call. At step s, a process attends to the keys of the one s places before it."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, group: Any, layout: str, learning: bool) -> None:
        self.group, self.device = group, query.device
        self.rank, self.size = place_in("ring_attention", group)
        shared = [*query.shape[:2], query.shape[3], *key.shape[:2], value.shape[3]]
        shared += [_DTYPES.index(query.dtype), LAYOUTS.index(layout), learning]
        queries, keys, *others = self._gather(torch.tensor([query.shape[2], key.shape[2], *shared])).T.tolist()
        for name, values in zip(_SHARED, others, strict=True):
            if len(set(values)) > 1:
                raise ValueError(f"ring_attention: the processes differ in {name}")
        self.lengths = sum(queries), sum(keys)
        self.query_chunks = self._chunks("query", queries, layout)
        self.key_chunks = self._chunks("key", keys, layout)

    def look(self, mask: Program, score: Program, batch: int, heads: int) -> None:
        """Finds the pairs of chunks that the mask hides, and tells the other processes."""
        self.mask, self.score = mask, score
        names = mask.text.split(";")
        grid = batch if "b" in names else 1, heads if "h" in names else 1
        own = self.query_chunks[self.rank]
        found = [self._extremes(q, k, *grid) for chunks in self.key_chunks for k in chunks for q in own]
        # By the queries' process, the keys' process, the key chunk and the query chunk.
        self._states = self._gather(torch.stack(found).view(self.size, len(own), len(own), 2)).tolist()

    def source(self, step: int) -> int:
        return (self.rank - step) % self.size

    def reader(self, step: int) -> int:
        return (self.rank + step) % self.size

    def needed(self, reader: int, source: int) -> list[Chunk]:
        """The source's key chunks that any of the reader's queries sees."""
        pairs = zip(self.key_chunks[source], self._states[reader][source], strict=True)
        return [chunk for chunk, states in pairs if any(most != HIDDEN for _, most in states)]

    def pieces(self, step: int) -> Iterator[Piece]:
        source = self.source(step)
        for column, keys in enumerate(self.key_chunks[source]):
            for row, queries in enumerate(self.query_chunks[self.rank]):
                least, most = self._states[self.rank][source][column][row]
                home = step == 0 and row == column
                if most != HIDDEN or home:
                    mask = Program("") if least == FULL else self._shifted(self.mask, BOOL, queries, keys)
                    yield Piece(queries, keys, mask, self._shifted(self.score, FLOAT, queries, keys), home)

    def _gather(self, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own, device=self.device) for _ in range(self.size)]
        distributed.all_gather(parts, own.to(self.device), self.group)
        return torch.stack(parts)

    def _chunks(self, name: str, lengths: list[int], layout: str) -> list[list[Chunk]]:
        chunks = [chunks_of(rank, self.size, sum(lengths), layout) for rank in range(self.size)]
        if (expected := list(map(held, chunks))) != lengths:
            raise ValueError(
                f"ring_attention: the processes hold {lengths} tokens of {name}, but the {layout} layout gives them "
                f"{expected}; take each process's tokens with ring_positions"
            )
        return chunks

    def _extremes(self, queries: Chunk, keys: Chunk, batch: int, heads: int) -> Tensor:
        """The least and the most visible state among the blocks of a pair of chunks."""
        exists = batch * heads * queries.length * keys.length > 0
        if not (exists and self.mask.text):
            return torch.full((2,), FULL if exists else HIDDEN, dtype=torch.uint8, device=self.device)
        shape = batch, heads, block_count(queries.length, _BLOCK), block_count(keys.length, _BLOCK)
        states = torch.empty(shape, dtype=torch.uint8, device=self.device)
        mask = self._shifted(self.mask, BOOL, queries, keys)
        ops.classify_blocks.default(states, *mask, queries.length, keys.length, _BLOCK, _BLOCK)
        return torch.stack(states.aminmax())

    def _shifted(self, program: Program, kind: int, queries: Chunk, keys: Chunk) -> Program:
        """The program as one piece must run it. Offsets are parameters, so all pieces share a GPU kernel."""
        if not program.text:
            return program
        builder = Builder()
        inputs = {
            "i": builder.apply("add", INT, builder.emit("i", INT), builder.add_int(queries.start)),
            "j": builder.apply("add", INT, builder.emit("j", INT), builder.add_int(keys.start)),
            "query_length": builder.add_int(self.lengths[0]),
            "key_length": builder.add_int(self.lengths[1]),
        }
        inputs |= {name: builder.emit(name, INT) for name in "bh"}
        if kind == FLOAT:
            inputs["score"] = builder.emit("score", FLOAT)
        return builder.finish(builder.splice(program, inputs, kind), kind)
