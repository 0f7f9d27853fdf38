"""The mixture-of-experts rows: routing and both products, as one layer of a model runs them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._matmul import moe, route
from ..dropin import megablocks, scattermoe, sonic_moe, vllm_moe
from .rows import READ, Call, Case, Row, Setting, Target

Layer = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Of x, the router's logits, w_up and w_down. A layer that includes its router takes that weight, not logits."""

FEW_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    experts: int
    top_k: int
    interleaved: bool = False
    """As GPT-OSS stores its experts: transposed too."""

    def __str__(self) -> str:
        return f"bf16 H {self.hidden}, I {self.inner}, {self.experts} experts, top {self.top_k}"


def _grouped_mm(shape: Shape, x: Tensor, logits: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    # A stable sort breaks ties as we do, which topk does not.
    best, ids = (part[:, : shape.top_k] for part in logits.sort(descending=True, stable=True))
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(shape.experts, device=x.device), right=True, out_int32=True)
    before = torch._grouped_mm(x.to(w_up.dtype)[order // shape.top_k], w_up.mT, ends)
    g, u = (before[:, ::2], before[:, 1::2]) if shape.interleaved else before.chunk(2, 1)
    results = torch._grouped_mm(functional.silu(g) * u, w_down.mT, ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    weights = best.float().softmax(1).to(results.dtype)
    return (results[places].view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def _ours(shape: Shape, x: Tensor, logits: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    weights, ids = route(logits, shape.top_k, renormalize=True)
    return moe(x, w_up, w_down, ids, weights, interleaved=shape.interleaved)


def _megablocks(shape: Shape, x: Tensor, router: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    host: Any = SimpleNamespace(
        router=SimpleNamespace(weight=router, bias=None, top_k=shape.top_k),
        experts=SimpleNamespace(gate_up_proj=w_up.mT, down_proj=w_down.mT),
        training=False,
    )
    return megablocks.layers.CPUMegaBlocksMoeMLP.forward(host, x)[0]


def _scattermoe(shape: Shape, x: Tensor, logits: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """As models that are written for ScatterMoE call it."""
    weights, ids = route(logits, shape.top_k, renormalize=True)
    groups = scattermoe.flatten_sort_count(ids, shape.experts)
    g, u = scattermoe.parallel_linear(x, w_up.mT, shape.top_k, *groups, grouped_out=True).chunk(2, 1)
    return scattermoe.parallel_linear(functional.silu(g) * u, w_down.mT, 1, *groups, gates=weights, grouped_in=True)


def _sonic_moe(shape: Shape, x: Tensor, router: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    w1, w2 = w_up.permute(1, 2, 0), w_down.permute(1, 2, 0)
    return sonic_moe.moe_TC_softmax_topk_layer(x, router, w1, None, w2, None, shape.top_k, None, concat_layout=True)[0]


def _vllm_moe(shape: Shape, x: Tensor, logits: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return vllm_moe.fused_moe(x, w_up, w_down, logits, shape.top_k, True)


DROPINS = {"megablocks": _megablocks, "scattermoe": _scattermoe, "sonic_moe": _sonic_moe, "vllm_moe": _vllm_moe}


def _weights(shape: Shape, columns: int, depth: int, device: torch.device) -> Tensor:
    """Each expert is another window on one random run, which is far quicker to make than all of them."""
    sizes = (depth, columns) if shape.interleaved else (columns, depth)
    values: Tensor = (torch.randn(columns * depth + shape.experts * 64, device=device) / depth**0.5).bfloat16()
    weights = values.as_strided((shape.experts, *sizes), (64, sizes[1], 1)).contiguous()
    return weights.mT if shape.interleaved else weights


def _inputs(shape: Shape, tokens: int, skewed: bool, device: torch.device) -> list[Tensor]:
    x, router = torch.randn(tokens, shape.hidden), torch.randn(shape.experts, shape.hidden) / shape.hidden**0.5
    if skewed:
        # A constant feature favours the first experts, so that their loads fall off roughly as 1 / rank.
        x[:, 0], router[:, 0] = 1, -0.7 * torch.arange(1, shape.experts + 1).log()
    w_up, w_down = (
        _weights(shape, 2 * shape.inner, shape.hidden, device),
        _weights(shape, shape.hidden, shape.inner, device),
    )
    return [x.to(device, torch.bfloat16), router.to(device, torch.bfloat16), w_up, w_down]


def _train(layer: Layer, inputs: Sequence[Tensor], upstream: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def call() -> Sequence[Tensor]:
        out = layer(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

    return call


def _infer(layer: Layer, inputs: Sequence[Tensor]) -> Call:
    """On a GPU, few tokens run in a graph, as a server runs them. It is captured at the first call."""
    if not inputs[0].is_cuda or len(inputs[0]) > FEW_TOKENS:
        return lambda: [layer(*inputs)]

    @functools.cache
    def captured() -> tuple[torch.cuda.CUDAGraph, Tensor]:
        layer(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, layer(*inputs)

    def call() -> Sequence[Tensor]:
        graph, out = captured()
        graph.replay()
        return [out]

    return call


def _case(shape: Shape, tokens: int, skewed: bool, training: bool, ours: Any, setting: Setting) -> Case:
    if setting.shrink > 1:
        hidden, inner = (max(size // setting.shrink // 8 * 8, 32) for size in (shape.hidden, shape.inner))
        shape, tokens = dataclasses.replace(shape, hidden=hidden, inner=inner), min(tokens, 512)
    inputs = _inputs(shape, tokens, skewed, setting.device)
    logits = functional.linear(*inputs[:2])
    layers: dict[str, Any] = {"grouped_mm": functools.partial(_grouped_mm, shape)}
    if ours in (_megablocks, _sonic_moe):
        layers["grouped_mm"] = lambda x, router, *weights: _grouped_mm(shape, x, functional.linear(x, router), *weights)
    else:
        inputs[1] = logits
    if setting.compiled_peers and setting.device.type != "cpu":
        torch.compiler.reset()
        layers["compiled grouped_mm"] = torch.compile(layers["grouped_mm"], dynamic=False)
    bind: Any = functools.partial(_train, upstream=torch.randn_like(inputs[0])) if training else _infer
    expert_size = 3 * shape.hidden * shape.inner
    if tokens <= FEW_TOKENS:
        work, limit = 2 * expert_size * len(route(logits, shape.top_k)[1].unique()), READ
    else:
        work, limit = 2 * expert_size * tokens * shape.top_k * (3 if training else 1), "bf16"
    peers = {name: bind(layer, inputs) for name, layer in layers.items()}
    if setting.device.type == "cpu" and tokens > FEW_TOKENS:
        # Without bf16 instructions, PyTorch is far faster on weights that are kept in float32.
        peers["grouped_mm in fp32"] = bind(layers["grouped_mm"], [*inputs[:2], *[w.float() for w in inputs[2:]]])
    return Case(bind(functools.partial(ours, shape), inputs), peers, work=work, limit=limit)


def _rows(
    name: str, shape: Shape, targets: dict[tuple[int, bool], Target], ours: Any, in_short_run: bool
) -> Iterator[Row]:
    for (tokens, training), target in targets.items():
        for skewed in (False, True)[: 1 if tokens == 1 or ours is not _ours else 2]:
            title = (
                f"moe {name} {tokens}-token {'skewed' if skewed else 'even'} {'training' if training else 'forward'}"
            )
            build = functools.partial(_case, shape, tokens, skewed, training, ours)
            yield Row(title, str(shape), build, target, full_only=skewed or not in_short_run)


def _cpu_rows() -> Iterator[Row]:
    shape = Shape(2048, 768, 32, 4)
    transposed = dataclasses.replace(shape, interleaved=True)
    targets = {(tokens, False): Target(share_of_limit=0.9) for tokens in (1, 8, 32)}
    targets |= {(512, False): Target(share_of_limit=0.82), (512, True): Target(speedup=2)}
    yield from _rows("plain", shape, targets, _ours, True)
    yield from _rows("transposed", transposed, targets, _ours, False)
    for name, ours in DROPINS.items():
        some = {key: targets[key] for key in ((1, False), (512, False), (512, name != "vllm_moe"))}
        yield from _rows(name, transposed if name == "megablocks" else shape, some, ours, False)


def _gpu_rows() -> Iterator[Row]:
    targets = {(1, False): Target(share_of_limit=0.7), (32, False): Target(share_of_limit=0.95)}
    targets |= {(16384, False): Target(1.5, less_memory=True), (16384, True): Target(1.35, less_memory=True)}
    yield from _rows("qwen3", Shape(2048, 768, 128, 8), targets, _ours, True)
    yield from _rows("qwen3", Shape(2048, 768, 128, 8), {(512, False): Target(speedup=1.5)}, _ours, False)
    yield from _rows("mixtral", Shape(4096, 14336, 8, 2), targets, _ours, False)
    yield from _rows("gpt-oss", Shape(2880, 2880, 32, 4, interleaved=True), targets, _ours, False)
    # An eighth of DeepSeek-V3's experts, as one of eight cards holds.
    yield from _rows("deepseek", Shape(7168, 2048, 32, 8), targets, _ours, False)


ROWS = {"cpu": tuple(_cpu_rows()), "cuda": tuple(_gpu_rows())}
