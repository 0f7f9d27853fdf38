"""Rotary embeddings and paging in plain PyTorch."""

import math

import torch


def tables(positions, pairs, device, dtype=torch.float32):
    """The cosines and sines of random angles."""
    angles = torch.rand(positions, pairs) * 2 * math.pi
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`x` [B,H,T,E] at `positions` [B,T], with arithmetic in its own dtype."""
    pairs = cos.shape[1]
    cos, sin = (table[positions][:, None].to(x.dtype) for table in (cos, sin))
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    first, second = (x[..., half] for half in halves)
    result = x.clone()
    result[..., halves[0]], result[..., halves[1]] = first * cos - second * sin, first * sin + second * cos
    return result


def paged(caches, page):
    """Dense caches [B,S,H,D] as shuffled pools [pages,page,H,D], then their int32 page table."""
    batch, length = caches[0].shape[:2]
    table = torch.randperm(batch * length // page).to(caches[0].device)
    pools = [x.reshape(-1, page, *x.shape[2:])[table.argsort()] for x in caches]
    return *pools, table.view(batch, -1).int()
