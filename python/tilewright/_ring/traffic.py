"""Moves keys and values to the processes that see them, and their gradients back."""

from collections.abc import Iterator

from torch import Tensor, distributed

from .layout import Chunk
from .plan import Plan

Blocks = dict[Chunk, tuple[Tensor, Tensor]]
"""Keys and values, or their gradients."""


class Transfer:
    """Sends blocks to one process and receives blocks from another, in the background."""

    def __init__(
        self, plan: Plan, sent: Blocks, target: int, expected: list[Chunk], source: int, like: tuple[Tensor, Tensor]
    ) -> None:
        def room(x: Tensor, chunk: Chunk) -> Tensor:
            return x.new_empty(*x.shape[:2], chunk.length, x.shape[3])

        self._received = {chunk: (room(like[0], chunk), room(like[1], chunk)) for chunk in expected}
        routes = (distributed.isend, sent, target), (distributed.irecv, self._received, source)
        # These keep the sent tensors alive. Both ends list the chunks in order.
        self._operations = [
            distributed.P2POp(verb, x.to(like[0].dtype).contiguous(), group=plan.group, group_peer=peer)
            for verb, blocks, peer in routes
            for chunk in sorted(blocks)
            for x in blocks[chunk]
        ]
        self._requests = distributed.batch_isend_irecv(self._operations) if self._operations else []

    def wait(self) -> Blocks:
        for request in self._requests:
            request.wait()
        return self._received


def circulate(plan: Plan, key: Tensor, value: Tensor) -> Iterator[Blocks]:
    """Yields each step's keys and values, while the next step's are on their way."""
    blocks = own = {chunk: (chunk.of(key), chunk.of(value)) for chunk in plan.key_chunks[plan.rank]}
    for step in range(1, plan.size):
        reader, source = plan.reader(step), plan.source(step)
        sent = {chunk: own[chunk] for chunk in plan.needed(reader, plan.rank)}
        transfer = Transfer(plan, sent, reader, plan.needed(plan.rank, source), source, (key, value))
        yield blocks
        blocks = transfer.wait()
    yield blocks


def send_back(plan: Plan, step: int, gradients: Blocks, key: Tensor, value: Tensor) -> Transfer:
    """Returns a step's gradients to their keys' process, and receives those of this process's keys."""
    reader = plan.reader(step)
    return Transfer(plan, gradients, plan.source(step), plan.needed(reader, plan.rank), reader, (key, value))
