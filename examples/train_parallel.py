"""Trains a small mixture-of-experts decoder whose tokens and experts are both spread over the processes.

    torchrun --standalone --nproc-per-node 2 examples/train_parallel.py

Each sequence repeats its first half, so the loss can fall only by attending to tokens that other processes hold.
The losses do not depend on the number of processes, but for rounding.
"""

import argparse
import os

import torch

# An optimiser imports this later, when it would keep the group alive. PyTorch 2.10 can then abort at exit.
import torch.distributed.nn
from torch import Tensor, distributed, nn

import tilewright as tw

VOCABULARY, WIDTH, HEADS, EXPERTS, TOP_K, BATCH = 32, 64, 2, 8, 2, 8


class Layer(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.norms = nn.Parameter(torch.ones(2, WIDTH))
        self.qkv, self.out, self.router = (nn.Linear(WIDTH, size, bias=False) for size in (3 * WIDTH, WIDTH, EXPERTS))
        self.by_distance = nn.Parameter(torch.zeros(HEADS, length))
        # Every process draws all the experts, to keep the generators in step, and keeps its own.
        up, down = torch.randn(EXPERTS, 2 * WIDTH, WIDTH), torch.randn(EXPERTS, WIDTH, WIDTH)
        rank, size = distributed.get_rank(), distributed.get_world_size()
        self.experts = nn.ParameterList(weight.chunk(size)[rank] / WIDTH for weight in (up, down))

    def score(self, x: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """`i` and `j` are positions in the whole sequence. The factor lets the table learn quickly."""
        return x + 40 * self.by_distance[h, (i - j).abs()]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(tw.rms_norm(x, self.norms[0])).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = tw.ring_attention(q, k, v, mask=tw.masks.causal, score=self.score)
        x = x + self.out(attended.transpose(1, 2).flatten(2))

        tokens = tw.rms_norm(x, self.norms[1]).flatten(0, 1)
        weights, ids = tw.route(self.router(tokens), TOP_K, renormalize=True)
        up, down = self.experts
        return x + tw.moe(tokens, up, down, ids, weights, group=distributed.group.WORLD).view_as(x)


def train(length: int, steps: int, device: torch.device) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Layer(length), nn.Linear(WIDTH, VOCABULARY)).to(device)
    shared = [parameter for name, parameter in model.named_parameters() if "experts" not in name]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    own = tw.ring_positions(length, device=device)
    half = length // 2

    for step in range(1, steps + 1):
        text = torch.randint(VOCABULARY, (BATCH, half)).repeat(1, 3).to(device)
        losses = nn.functional.cross_entropy(model(text[:, own]).mT, text[:, own + 1], reduction="none")
        loss = (losses * (own >= half)).sum() / (BATCH * (length - half))
        optimizer.zero_grad()
        loss.backward()
        # An expert's gradient covers every process's tokens already. The others cover this process's.
        for total in (loss.detach(), *(parameter.grad for parameter in shared)):
            distributed.all_reduce(total)
        optimizer.step()
        if distributed.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=256, help="the length of a sequence (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes one GPU per process")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ or EXPERTS % int(os.environ["WORLD_SIZE"]):
        parser.error(f"start this with torchrun, on a number of processes that divides {EXPERTS}")
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(arguments.tokens, arguments.steps, torch.device(arguments.device))
    # Otherwise one of gloo's threads may still hold a tensor when Python exits, which aborts the process.
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
