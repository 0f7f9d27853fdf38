"""Patching keeps the outputs and gradients of every architecture that runs from a tiny config, or refuses it."""

import collections
import contextlib
import inspect
import warnings

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tiny_architectures import LENGTH, build_model, list_architectures, propose_inputs

MIN_ARCHITECTURE_COUNT = 400
SEQUENCE_LENGTHS = [5, LENGTH - 5]


class NotRunnableError(Exception):
    """The unpatched architecture does not run from a tiny config."""


def get_float_outputs(output):
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def run_step(model, inputs):
    """Returns every floating-point output, and the gradient of a random projection of them."""
    torch.manual_seed(0)
    outputs = get_float_outputs(model(**inputs))
    torch.manual_seed(1)
    loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    if loss.requires_grad and not loss.isnan():
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # LeViT caches its attention biases with their graph.
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        results["gradients"] = torch.cat([gradient.flatten() for gradient in gradients])
    return results


def run_padded_step(model, inputs):
    """The first row is padded on the left, and the second on the right."""
    tokens = inputs.get("input_ids", inputs.get("input_features", inputs.get("input_values")))
    mask = torch.ones(tokens.shape[:2], dtype=torch.long)
    mask[0, : 3 * ("input_ids" in inputs)] = mask[1, mask.shape[1] // 2 :] = 0
    return run_step(model, inputs | {"attention_mask": mask})


@torch.no_grad()
def run_cached_steps(model, inputs):
    """Runs a prefill, a chunk and one token."""
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    cache_arguments, results = {}, {}
    for index, chunk in enumerate(inputs[name].tensor_split([3, -1], 1)):
        output = model(**inputs | {name: chunk, "use_cache": True} | cache_arguments)
        cache_arguments = dict([next(item for item in output.items() if isinstance(item[1], transformers.Cache))])
        results[f"step {index}"] = output[0]
    return results


@torch.no_grad()
def run_sequences(model, inputs):
    """A patched model gets the sequences packed, and an unpatched one separately."""
    names = inspect.signature(model.forward).parameters
    assert list(inputs) == ["input_ids"] and "position_ids" in names

    def run_model(ids, positions):
        # Without token types, PaliGemma's mask on SDPA depends on whether the row is packed.
        types = {"token_type_ids": torch.zeros_like(ids)} if "token_type_ids" in names else {}
        return model(input_ids=ids.contiguous(), position_ids=positions, **types)[0]

    positions = [torch.arange(length).expand(2, -1) for length in SEQUENCE_LENGTHS]
    if "attention" in tw.patch_report(model):
        return {"output": run_model(inputs["input_ids"], torch.cat(positions, 1))}
    output = torch.cat(list(map(run_model, inputs["input_ids"].split(SEQUENCE_LENGTHS, 1), positions)), 1)
    assert output.shape[:2] == (2, LENGTH)
    return {"output": output}


def find_runnable_model(model_type, class_name):
    """Returns the model, its inputs and their results. Raises the first error if nothing runs."""
    errors = []
    for shrinks_width in (True, False):
        try:
            model = build_model(model_type, class_name, shrinks_width)
            for inputs in propose_inputs(model):
                try:
                    return model, inputs, run_step(model, inputs)
                except Exception as error:
                    errors.append(error)
        except Exception as error:
            errors.append(error)
    raise NotRunnableError(repr(errors[0]) if errors else "no inputs are known")


def compare_with_patched(model, inputs, expected):
    """Returns "kept" or "refused", or raises AssertionError. `expected` maps a run function to its results."""
    for run in (run_step, run_padded_step, run_cached_steps, run_sequences):
        with contextlib.suppress(Exception):  # Not every model takes padding, a cache or positions.
            expected[run] = expected.get(run) or run(model, inputs)
    try:
        tw.patch(model)
        verdict = "kept"
    except ValueError as error:
        assert "AttentionInterface" in str(error) and not tw.patch_report(model)
        tw.patch(model, skip="attention")
        verdict = "refused"
    for run, references in expected.items():
        results = run(model, inputs)
        for name, reference in references.items():
            is_finite = reference.abs() < 1e30
            error, norm = (results[name] - reference)[is_finite].norm(), reference[is_finite].norm()
            assert error <= 1e-3 * norm, f"{run.__name__}, {name}: the error is {error:.2g} of {norm:.2g}"
    tw.unpatch(model)
    return verdict


def check_architecture(model_type, class_name):
    """Checks the default implementations, and then the eager ones."""
    model, inputs, results = find_runnable_model(model_type, class_name)
    verdict = compare_with_patched(model, inputs, {run_step: results})
    if verdict == "kept" and model.config._attn_implementation != "eager":
        model.set_attn_implementation("eager")
        model.set_experts_implementation("eager")
        compare_with_patched(model, inputs, {})
    return verdict


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_every_architecture_keeps_its_results_or_is_refused(monkeypatch):
    # Some default configs name a backbone on the Hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    counts, failures = collections.Counter(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for model_type, class_name in list_architectures().items():
            try:
                counts[check_architecture(model_type, class_name)] += 1
            except NotRunnableError:
                counts["not runnable"] += 1
            except Exception as error:
                failures[model_type] = repr(error)
    print(dict(counts))
    assert not failures
    assert counts["kept"] + counts["refused"] >= MIN_ARCHITECTURE_COUNT
