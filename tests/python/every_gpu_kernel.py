"""Launches each kind of GPU kernel once, on small ragged inputs, for compute-sanitizer or the emulator to watch.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/python/every_gpu_kernel.py
"""

import sys

import torch

import tilewright as tw
from tilewright.flex import create_block_mask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rand(*shape, dtype=torch.bfloat16, learns=False):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(learns)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def train(out):
    out.backward(rand(*out.shape, dtype=out.dtype))


def attend(width, dtype=torch.bfloat16, **options):
    q, k, v = (rand(1, heads, 300, width, dtype=dtype, learns=True) for heads in (2, 1, 1))
    train(tw.attention(q, k, v, **{"mask": tw.masks.causal, **options}))


def attention():
    attend(128)
    attend(64, query_offsets=ints(0, 130, 290), key_offsets=ints(0, 130, 290))
    attend(256)
    attend(64, torch.float32)
    attend(64, batch_invariant=True)
    documents, bias = (torch.arange(300) // 90).to(DEVICE), rand(600, dtype=torch.float32, learns=True)
    attend(
        64, mask=tw.masks.documents(documents), score=lambda s, b, h, i, j: s + bias[i - j + 300], deterministic=True
    )
    create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 300, 300, device=DEVICE)


def decoding():
    pages = {"page_table": torch.randperm(40).int().view(2, 20).to(DEVICE), "key_lengths": ints(310, 77)}
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        pool = rand(40, 2, 16, 128, dtype=dtype)
        tw.attention(rand(2, 8, 1, 128), pool, pool, key_splits=2, **pages)


def experts():
    for tokens in (3, 1000):
        weights, ids = tw.route(rand(tokens, 72, dtype=torch.float32, learns=True), 2)
        shapes = (tokens, 136), (72, 176, 136), (72, 136, 88)
        train(tw.moe(*[rand(*shape, learns=True) for shape in shapes], ids, weights))


def quantised():
    weight = rand(8712, 384)
    for rows in (1, 150):
        tw.linear(rand(rows, 384), tw.quantize(weight, "int4"))
        tw.linear(tw.quantize(rand(rows, 384), "fp8-group"), tw.quantize(weight, "fp8-block"))


def rows():
    for width in (768, 770):
        train(tw.rms_norm(rand(37, width, learns=True), rand(width, learns=True), 1e-6))
        train(tw.gated(rand(37, width, learns=True)))
    train(tw.rotary(rand(2, 37, 64, learns=True), rand(37, 32), rand(37, 32)))


FAMILIES = {family.__name__: family for family in (attention, decoding, experts, quantised, rows)}

if __name__ == "__main__":
    for name, family in FAMILIES.items():
        if name in sys.argv or len(sys.argv) == 1:
            family()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            print(name, "ran", flush=True)
