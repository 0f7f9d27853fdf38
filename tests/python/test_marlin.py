"""The Marlin-named functions of the drop-in for vllm-moe, on tensors that are laid out as callers lay them out."""

import weakref

import pytest
import torch

from test_quantized_moe_dropins import GROUP, SHAPES, E, check, packed, routed, unsigned
from tilewright.dropin import vllm_moe

INTERLEAVES = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}


def tiles_of(codes, bits):
    """From [E, N, K]. Each of 32 lanes has its operands of `mma.m16n8k16` for 16 features and 64 columns in a row."""
    columns, features = torch.tensor(
        [
            (8 * product + lane // 4, 2 * (lane % 4) + step)
            for lane in range(32)
            for product in range(8)
            for step in (0, 1, 8, 9)
        ]
    ).T
    blocks = codes.unflatten(2, (-1, 16)).unflatten(1, (-1, 64)).permute(0, 3, 1, 2, 4)
    return packed(blocks[..., columns, features].flatten(2), bits, 2, torch.int32, INTERLEAVES[bits])


def by_lanes(lists, is_grouped):
    """From [E, N, groups]. Lanes scale their operands by group, and otherwise their sums."""
    order = [8 * product + column for column in range(8) for product in range(8)]
    if not is_grouped:
        order = [8 * product + 2 * lane + half for lane in range(4) for product in range(4) for half in (0, 1)]
    return lists.mT.unflatten(2, (-1, len(order)))[..., order].flatten(2)


def layer(device, bits, kind):
    """The arguments from w1 to w2_scale, the options, and the weights that they stand for."""
    tiles, scales, dense, options = [], [], [], {"num_bits": bits, "is_k_full": kind != "split"}
    for n, shape in enumerate(SHAPES, 1):
        whole = (*shape[:2], 3 * shape[2]) if kind == "split" else shape
        group = shape[2] if kind.endswith("by rows") else GROUP
        codes, scale, points, exact = unsigned(whole, bits, kind.startswith("awq"), group)
        perm = torch.empty(E, 0, dtype=torch.int32)
        sizes = shape[2], shape[1]
        if kind in ("reordered", "split"):
            features = torch.rand(E, whole[2]).argsort(1)[:, : shape[2]]
            codes, exact = (each.gather(2, features[:, None].expand(shape)) for each in (codes, exact))
            groups, perm = (each.int() for each in (features // GROUP).sort(1))
            options |= {f"g_idx{n}": groups.to(device), f"sort_indices{n}": perm.to(device)}
        tiles.append(tiles_of(codes.gather(2, perm.long()[:, None].expand(shape)) if perm.numel() else codes, bits))
        scales.append(by_lanes(scale, group < whole[2]))
        dense.append(exact)
        if kind.startswith("awq"):
            stored, repack = packed(codes.mT, bits, 2, torch.int32, INTERLEAVES[bits]), vllm_moe.awq_marlin_moe_repack
            given, zeros = (
                packed(each, bits, 2, torch.int32, INTERLEAVES[bits]).to(device)
                for each in (points.mT, by_lanes(points, True))
            )
            assert torch.equal(vllm_moe.moe_awq_to_marlin_zero_points(given, given.shape[1], shape[1], bits), zeros)
            options[f"w{n}_zeros"] = zeros
        else:
            stored, repack = packed(codes.mT, bits, 1, torch.int32), vllm_moe.gptq_marlin_moe_repack
        assert torch.equal(repack(stored.to(device), perm.to(device), *sizes, bits).cpu(), tiles[-1])
        assert torch.equal(vllm_moe.marlin_moe_permute_scales(scale.mT, *sizes, group), scales[-1])
    return [each.to(device) for each in tiles + scales], options, dense


@pytest.mark.parametrize("kind", ["gptq", "gptq by rows", "reordered", "split", "awq", "awq by rows"])
@pytest.mark.parametrize("bits", [4, 8])
def test_experts(device, bits, kind):
    (x, weights, ids), (given, options, dense) = routed(device), layer(device, bits, kind)
    check(vllm_moe.fused_marlin_moe(x, *given, None, weights, ids, **options), x, dense, weights, ids)
    given[3].mul_(2)
    check(
        vllm_moe.fused_marlin_moe(x, *given, None, weights, ids, **options), x, [dense[0], dense[1] * 2], weights, ids
    )


def test_a_compiled_layer_converts_its_weights_once(monkeypatch):
    (x, weights, ids), (given, options, dense) = routed("cpu"), layer("cpu", 4, "awq")
    compiled = torch.compile(vllm_moe.fused_marlin_moe, fullgraph=True, backend="aot_eager")
    check(compiled(x, *given, None, weights, ids, **options), x, dense, weights, ids)
    converted = []
    monkeypatch.setattr(vllm_moe._marlin, "from_tiles", lambda *arguments: converted.append(arguments))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled(-x, *given, None, weights, ids, **options), -x, dense, weights, ids)
    assert not converted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_bits": 8}, "w1 is not repacked 8-bit codes"),
        ({"sort_indices2": None}, "g_idx2 and sort_indices2 must both be"),
        ({"g_idx1": None, "is_k_full": False}, "g_idx1 and sort_indices1 must both be"),
    ],
)
def test_options_that_do_not_fit_raise(change, message):
    (x, weights, ids), (given, options, _) = routed("cpu"), layer("cpu", 4, "reordered")
    with pytest.raises(ValueError, match=message):
        vllm_moe.fused_marlin_moe(x, *given, None, weights, ids, **options | change)


def test_columns_that_fill_no_tile_raise():
    with pytest.raises(ValueError, match="size_n is 32"):
        vllm_moe.gptq_marlin_moe_repack(torch.zeros(1, 2, 32, dtype=torch.int32), torch.empty(0), 16, 32, 4)


@pytest.mark.parametrize("memory", ["tensor", "inference", "numpy"])
@pytest.mark.parametrize("token_count", [1, 9])
def test_writes_that_bump_no_version_are_noticed(memory, token_count):
    x, weights, ids = (each[:token_count] for each in routed("cpu"))
    with torch.inference_mode(memory == "inference"):
        (given, options, _), (source, source_options, dense) = (layer("cpu", 4, "awq") for _ in range(2))
        tensors, new_tensors = (
            [*a, b["w1_zeros"], b["w2_zeros"]] for a, b in ((given, options), (source, source_options))
        )
        targets = [torch.from_numpy(each.numpy()) if memory == "numpy" else each.data for each in tensors]
        for target, values in zip(targets, new_tensors, strict=True):
            vllm_moe.fused_marlin_moe(x, *given, None, weights, ids, **options)
            target.copy_(values)
        check(vllm_moe.fused_marlin_moe(x, *given, None, weights, ids, **options), x, dense, weights, ids)


def test_converted_weights_are_freed_with_their_sources():
    (x, weights, ids), (given, options, _) = routed("cpu"), layer("cpu", 4, "reordered")
    vllm_moe.fused_marlin_moe(x, *given, None, weights, ids, **options)
    ((_, converted),) = vllm_moe._derived._states[given[0].untyped_storage()].results.values()
    references = [weakref.ref(each) for each in (*given, *converted)]
    del given, converted
    assert not any(reference() is not None for reference in references)
