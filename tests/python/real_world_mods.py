"""Masks and score changes from published models, spelt as their authors spell them, for B=2, H=4 and 144 tokens."""

import torch
import torch.nn.functional as F

B, H, N = 2, 4, 144


@torch.library.custom_op("approx::tanh", mutates_args=())
def _approx_tanh(x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x)


_approx_tanh.register_fake(torch.empty_like)


class ApproxTanh(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.ops.approx.tanh(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2)

    @staticmethod
    def vmap(info, in_dims, x):
        return torch.tanh(x), 0


def causal(b, h, i, j):
    return i >= j


def and_masks(*masks):
    def mask(b, h, i, j):
        result = b.new_ones((), dtype=torch.bool)
        for part in masks:
            result = result & part(b, h, i, j).to(result.device)
        return result

    return mask


def or_masks(*masks):
    def mask(b, h, i, j):
        result = b.new_zeros((), dtype=torch.bool)
        for part in masks:
            result = result | part(b, h, i, j)
        return result

    return mask


def _near(q, k, size, kernel):
    return (q.clamp(kernel // 2, size - 1 - kernel // 2) - k).abs() <= kernel // 2


def _natten(coordinates):
    def mask(b, h, i, j):
        (qx, qy), (kx, ky) = coordinates(i), coordinates(j)
        return _near(qx, kx, 12, 5) & _near(qy, ky, 12, 5)

    return mask


def _morton(index):
    def even_bits(x):
        x = x & 0x55555555
        for shift, keep in ((1, 0x33333333), (2, 0x0F0F0F0F), (4, 0x00FF00FF)):
            x = (x | (x >> shift)) & keep
        return x

    return even_bits(index), even_bits(index >> 1)


def _sliding_tiles(sizes):
    def mask(b, h, i, j):
        q, k, near = i // 8, j // 8, True
        for size in sizes:
            near = _near(q % size, k % size, size, 3 if size > 2 else 1) & near
            q, k = q // size, k // size
        return ((i < 128) & (j < 128) & near) | (i >= 128) | (j >= 128)

    return mask


def _block_diffusion(b, h, i, j):
    qb, kb, q_noisy, k_noisy = i % 72 // 8, j % 72 // 8, i < 72, j < 72
    return (q_noisy & k_noisy & (qb == kb)) | (q_noisy & ~k_noisy & (qb > kb)) | (~q_noisy & ~k_noisy & (qb >= kb))


def masks(device):
    """Each mask by name."""

    def ints(values, dtype=torch.int64):
        return torch.as_tensor(values).to(device, dtype)

    def coin(*shape, odds=0.5):
        return (torch.rand(shape) < odds).to(device)

    off = ints([0, 10, 75, 76, 130, N], torch.int32)
    doc = torch.repeat_interleave(off.diff())
    seq, pre = torch.stack([doc, doc.flip(0)]), ints([0, 0, 2, 2, 0])
    is_global, ancestors, pad, tile_map = coin(N, odds=0.05), coin(N, 20), coin(B, N, odds=0.8), coin(B, H, 9, 9)
    prefix, left_pad, offset = ints([5, 130]), ints([0, 7]), ints(3)
    intervals, image = ints([[0, 40], [30, 100], [100, N]]), ints(torch.arange(N) // 48)
    top, sizes = ints(torch.randint(9, (B, H, 9, 3)), torch.int32), ints(torch.randint(1, 17, (9,)))
    logical = ints([[2, -1, 0, 1, -1, 4, 3, -1, 5], [-1, 0, 1, 2, 3, -1, -1, 5, 4]])

    def packed_causal(b, h, i, j):
        return (off[doc[i]] <= j) & (j <= i)

    def shared_prefix(b, h, i, j):
        p = pre[doc[i]]
        return packed_causal(b, h, i, j) | ((p != doc[i]) & (off[p] <= j) & (j < off[p + 1]))

    def flamingo(b, h, i, j):
        interval = intervals[image[j]]
        return (interval[0] <= i) & (i < interval[1])

    def paged(b, h, i, j):
        page = logical[b, j // 16]
        position = page * 16 + j % 16
        inner = (doc[i] >= doc[position]) & (position < prefix[b] + 60)
        return torch.where(page >= 0, inner, False)

    return {
        "causal": causal,
        "bidirectional": lambda b, h, i, j: i >= 0,
        "sliding window": and_masks(causal, lambda b, h, i, j: i - j <= 20),
        "two-sided window": lambda b, h, i, j: abs(i - j) < 9,
        "uneven window": lambda b, h, i, j: ((i - j >= 0) & (i - j < 30)) | ((j - i > 0) & (j - i < 4)),
        "dilated window": lambda b, h, i, j: (torch.abs(i - j) <= 40) & (torch.abs(i - j) % 3 == 0),
        "global and window": lambda b, h, i, j: ((i - j).abs() <= 5) | is_global[i] | is_global[j],
        "prefix": or_masks(lambda b, h, i, j: j < prefix[b], causal),
        "document": lambda b, h, i, j: (doc[i] == doc[j]) & causal(b, h, i - off[doc[i]], j - off[doc[j]]),
        "packed causal": packed_causal,
        "shared prefix": shared_prefix,
        "batchify": lambda b, h, i, j: (i // 48 == j // 48) & causal(b, h, i % 48, j % 48),
        "block diffusion": _block_diffusion,
        "flamingo": flamingo,
        "tree": lambda b, h, i, j: (j < 100) | ((j >= 100) & (j < 120) & ancestors[i, torch.clamp(j - 100, 0, 19)]),
        "tree training": lambda b, h, i, j: (j < 30) | ((i // 8 == (j - 30) // 8) & ((j - 30) % 8 <= i % 8)),
        "sasa": lambda b, h, i, j: ((i // 12 - j // 12).abs() <= 2) & ((i % 12 - j % 12).abs() <= 2),
        "natten": _natten(lambda x: (x // 12, x % 12)),
        "tiled natten": _natten(lambda x: (x // 16 // 3 * 4 + x % 16 // 4, x // 16 % 3 * 4 + x % 4)),
        "morton natten": _natten(_morton),
        "sliding tiles 2-d": _sliding_tiles((4, 4)),
        "sliding tiles 3-d": _sliding_tiles((4, 2, 2)),
        "spatial": lambda b, h, i, j: (i < 6) | (j < 6 + 23) | (torch.abs(i - j) < 10),
        "temporal": lambda b, h, i, j: (i < 6) | (j < 6) | (torch.abs((i - 6) % 23 - (j - 6) % 23) < 3),
        "top-k tiles": lambda b, h, i, j: (top[b, h, i // 16, :] == (j // 16).unsqueeze(-1)).any(dim=-1),
        "tile map": lambda b, h, i, j: tile_map[b, h, i // 16, j // 16] & (j % 16 < sizes[j // 16]),
        "paged": paged,
        "offset": lambda b, h, i, j: causal(b, h, i + offset, j + 10),
        "padding": lambda b, h, i, j: pad[b, j] & True,
        "packed": lambda b, h, i, j: seq[b, i] == seq[b, j],
        "chunked": and_masks(causal, lambda b, h, i, j: (i - left_pad[b]) // 32 == (j - left_pad[b]) // 32),
        "blockwise": or_masks(causal, lambda b, h, i, j: (seq[b, i] == seq[b, j]) & (seq[b, i] - 2 >= 0)),
        "padded documents": and_masks(causal, lambda b, h, i, j: (seq[b, i] == seq[b, j]) & (seq[b, i] > 0)),
    }


def scores(device):
    """Each score change by name, followed by the tensors that it learns."""

    def weights(*shape):
        return torch.randn(shape).to(device).requires_grad_()

    slope, temperature, table, spatial = weights(H), weights(), weights(2 * N), weights(H, 8)
    shared, per_head, edges = weights(B, 1, N, N), weights(B, H, N, N), weights(2, H, 5)
    q_rope, k_rope = weights(B, H, N, 4), weights(B, H // 2, N, 4)
    distance = torch.randint(8, (B, N, N), dtype=torch.int32).to(device)
    hops, kinds = torch.randint(3, (B, N, N)).to(device), torch.randint(5, (B, N, N, 2)).to(device)

    def edge(s, b, h, i, j):
        total = torch.zeros_like(s)
        for n, w in enumerate(edges.unbind(0)):
            total = total + torch.where(hops[b, i, j] > n, w[h, kinds[b, i, j, n]], 0.0)
        return s + total / hops[b, i, j].clamp(min=1)

    def activation(act):
        return lambda s, b, h, i, j: torch.log(act(s) + 1.0)

    return {
        "alibi": (lambda s, b, h, i, j: s + (j - i) * torch.exp2(-((h + 1) * 8.0 / H)),),
        "alibi slopes": (lambda s, b, h, i, j: s + (j - i) * slope[h] / 16, slope),
        "softcap": (lambda s, b, h, i, j: 2.0 * torch.tanh(s / 2.0),),
        "approximate softcap": (lambda s, b, h, i, j: 2 * ApproxTanh.apply(s / 2),),
        "softcap and mask": (lambda s, b, h, i, j: 3 * torch.tanh(s / 3) + shared[b][0][i][j], shared),
        "per-head bias": (lambda s, b, h, i, j: s + per_head[b][h][i][j], per_head),
        "relative": (lambda s, b, h, i, j: s + (i - j),),
        "head": (lambda s, b, h, i, j: s + 2 * h,),
        "causal bias": (lambda s, b, h, i, j: torch.where(i >= j, s, -float("inf")),),
        "temperature": (lambda s, b, h, i, j: s * temperature, temperature),
        "sandwich": (lambda s, b, h, i, j: s + table[i - j + N] * slope[h], table, slope),
        "indexed twice": (lambda s, b, h, i, j: s + table[i] * table[j], table),
        "ignores the score": (lambda s, b, h, i, j: table[j - i], table),
        "gelu": (activation(F.gelu),),
        "relu": (activation(F.relu),),
        "silu": (activation(F.silu),),
        "graph spatial": (lambda s, b, h, i, j: s + spatial[h, distance[b, i, j]], spatial),
        "graph edge": (edge, edges),
        "rope dot": (
            lambda s, b, h, i, j: s + 0.5 * torch.dot(q_rope[b, h, i], k_rope[b, h // 2, j, :]),
            q_rope,
            k_rope,
        ),
    }
