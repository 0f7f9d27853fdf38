"""Usage: check_hub_builds.py DIR [--transformers]

Loads every kernel in DIR with the real `kernels` client, all in one process and without Tilewright, and runs each.
"""

import importlib.util
import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import kernels
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(sys.argv[1]).absolute()


def causal_attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def run_flash_attn2(kernel):
    inputs = torch.randn(3, 2, 4, 97, 32, requires_grad=True)
    ours = kernel.flash_attn_func(*inputs.transpose(2, 3), causal=True).transpose(1, 2)
    expected = causal_attention(*inputs)
    assert_close(ours, expected)
    assert_close(*[torch.autograd.grad(out.square().sum(), inputs) for out in (ours, expected)], atol=1e-4, rtol=1e-4)
    # The library carries its own libstdc++, whose exceptions must still reach Python.
    try:
        kernel._ops._native.ops.cpu_select("no such instruction set")
    except (ValueError, RuntimeError) as error:
        assert "no such instruction set" in str(error)
    else:
        raise AssertionError("a bad argument was accepted")


def run_flex_attention(kernel):
    q, k, v = torch.randn(3, 1, 2, 200, 32)
    mask = kernel.create_block_mask(lambda b, h, i, j: i >= j, None, None, 200, 200, device="cpu")
    compiled = torch.compile(kernel.flex_attention, backend="aot_eager", fullgraph=True)
    for attend in (kernel.flex_attention, compiled):
        assert_close(attend(q, k, v, block_mask=mask), causal_attention(q, k, v))


def run_paged_attention(kernel):
    q, (k, v), out, one = torch.randn(1, 2, 32), torch.randn(2, 11, 2, 32), torch.empty(1, 2, 32), torch.ones(1)
    caches = torch.zeros(1, 2, 8, 16, 4), torch.zeros(1, 2, 32, 16)
    kernel.reshape_and_cache(k, v, *caches, torch.arange(11), "auto", one, one)
    pages, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([11], dtype=torch.int32)
    kernel.paged_attention_v1(out, q, *caches, 2, 32**-0.5, pages, lengths, 16, 11, None, "auto", one, one)
    expected = functional.scaled_dot_product_attention(*[x.transpose(0, 1) for x in (q, k, v)])
    assert_close(out, expected.transpose(0, 1))


def run_activation(kernel):
    x = torch.randn(5, 66)
    assert_close(kernel.silu_and_mul(torch.empty(5, 33), x), functional.silu(x[:, :33]) * x[:, 33:])


def run_relu(kernel):
    x = torch.randn(5, 33)
    assert_close(kernel.relu(x), x.relu())


def run_rmsnorm(kernel):
    x, weight = torch.randn(5, 33), torch.randn(33)
    assert_close(kernel.apply_rms_norm(x, weight, 1e-6), functional.rms_norm(x, [33], weight, 1e-6))


def run_rotary(kernel):
    x1, x2, cos, sin, out1, out2 = torch.randn(6, 2, 5, 3, 16)
    kernel.apply_rotary(x1, x2, cos, sin, out1, out2, False)
    assert_close((out1, out2), (x1 * cos - x2 * sin, x1 * sin + x2 * cos))


def small_moe():
    """Inputs, up and down weights, routing weights and expert ids, and the SwiGLU layer's result."""
    x, up, down = torch.randn(9, 32), torch.randn(4, 48, 32) / 8, torch.randn(4, 32, 24) / 8
    weights, ids = torch.rand(9, 4).topk(2)
    gate, value = torch.einsum("th,tkih->tki", x, up[ids]).chunk(2, -1)
    return x, up, down, weights, ids, torch.einsum("tk,tki,tkhi->th", weights, functional.silu(gate) * value, down[ids])


def run_megablocks(kernel):
    a, b = torch.randn(9, 32), torch.randn(2, 32, 16)
    assert_close(kernel.gg_ops.gmm(a, b, torch.tensor([4, 5])), torch.cat([a[:4] @ b[0], a[4:] @ b[1]]))


def run_scattermoe(kernel):
    x, up, _, weights, ids, _ = small_moe()
    out = kernel.parallel_linear(x, up.mT, 2, *kernel.flatten_sort_count(ids, 4), gates=weights)
    assert_close(out, torch.einsum("tk,th,tkih->ti", weights, x, up[ids]))


def run_sonic_moe(kernel):
    x, up, down, weights, ids, expected = small_moe()
    routing = weights.flatten(), torch.arange(9).repeat_interleave(2).int(), ids.flatten().int()
    experts = up.permute(1, 2, 0), None, down.permute(1, 2, 0), None, 4
    swiglu = importlib.import_module(f"{kernel.__name__}.enums").ActivationType.SWIGLU
    assert_close(
        kernel.moe_general_routing_inputs(x, *routing, *experts, None, swiglu, concat_layout=True)[0], expected
    )


def run_fbgemm(kernel):
    x, weight = torch.randn(5, 64), torch.randn(32, 64)
    (xq, x_scale), (wq, w_scale) = kernel.quantize_fp8_per_row(x), kernel.quantize_fp8_per_row(weight)
    expected = (xq.float() * x_scale[:, None]) @ (wq.float() * w_scale[:, None]).T
    assert_close(kernel.f8f8bf16_rowwise(xq, wq, x_scale, w_scale), expected.bfloat16())


def run_vllm_moe(kernel):
    *arguments, expected = small_moe()
    assert_close(kernel.fused_experts(*arguments), expected)


class KernelsUsed(TorchDispatchMode):
    names = frozenset()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        # A kernel's namespace is _<kernel>_<backend>_<hash>.
        self.names |= {operator.namespace.rsplit("_", 2)[0][1:].replace("_", "-")}
        return operator(*arguments, **options or {})


def kernelize_and_compare(model, inputs, layers, also=(), prepare=lambda: None):
    """`layers` maps a model's hooks to "kernel:layer". Results and gradients must stay, and each kernel must run."""

    def results():
        out = model(inputs)
        out = getattr(out, "logits", out)
        return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))

    expected = results()
    prepare()
    places = {hook: place.split(":") for hook, place in layers.items()}
    mapping = {
        hook: {"cpu": kernels.LocalLayerRepository(ROOT / kernel, layer_name=layer)}
        for hook, (kernel, layer) in places.items()
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    with KernelsUsed() as used:
        assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    wanted = {*also, *(kernel for kernel, _ in places.values())}
    assert wanted <= used.names, wanted - used.names
    print(f"kernelize runs {type(model).__name__} on {', '.join(sorted(wanted))}")


def kernelize_a_plain_model():
    def hooked(name, kind):
        return kernels.use_kernel_forward_from_hub(name)(type(name, (kind,), {}))()

    model = nn.Sequential(nn.Linear(8, 9), hooked("ReLU", nn.ReLU), nn.Linear(9, 9), hooked("GELU", nn.GELU))
    kernelize_and_compare(model, torch.randn(3, 8), {"ReLU": "relu:ReLU", "GELU": "activation:Gelu"})


def kernelize_transformers_models():
    from transformers import AutoConfig, AutoModelForCausalLM

    def tiny(name, **options):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = AutoConfig.for_model(name, vocab_size=50, num_hidden_layers=2, head_dim=16, **sizes, **options)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    os.environ["LOCAL_KERNELS"] = f"kernels-community/flash-attn2={ROOT / 'flash-attn2'}"
    llama, tokens = tiny("llama"), torch.randint(50, (2, 19))
    kernelize_and_compare(
        llama,
        tokens,
        {"RMSNorm": "rmsnorm:RMSNorm", "SiLU": "activation:Silu", "rotary_pos_emb": "rotary:apply_rotary_transformers"},
        also=["flash-attn2"],
        prepare=lambda: llama.set_attn_implementation("kernels-community/flash-attn2"),
    )
    gpt_oss = tiny("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    # Only older releases of transformers have this hook.
    kernels.replace_kernel_forward_from_hub(type(gpt_oss.model.layers[0].mlp), "MegaBlocksMoeMLP")
    kernelize_and_compare(gpt_oss, tokens, {"MegaBlocksMoeMLP": "megablocks:MegaBlocksMoeMLP"})


def main():
    assert importlib.util.find_spec("tilewright") is None
    torch.manual_seed(0)
    folders = sorted(ROOT.iterdir())
    assert folders
    for folder in folders:
        # PyTorch's own backend, then the CPU's variant beside it.
        for backend in (None, "cpu"):
            kernel = kernels.get_local_kernel(folder, backend=backend)
            globals()[f"run_{folder.name.replace('-', '_')}"](kernel)
            print(f"kernels {kernels.__version__} runs {kernel.__name__}")
    kernelize_a_plain_model()
    if "--transformers" in sys.argv:
        kernelize_transformers_models()


main()
