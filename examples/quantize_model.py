"""Prints a language model's perplexity and speed in bfloat16 and in quantised formats."""

import argparse
import copy
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

WINDOW, NEW_TOKENS = 512, 32


def measure(model: Any, windows: torch.Tensor) -> str:
    losses = [model(window[None], labels=window[None]).loss for window in windows]
    start = time.perf_counter()
    step = model(windows[:1], logits_to_keep=1)
    prompt = time.perf_counter() - start
    times = []
    for _ in range(NEW_TOKENS):
        start = time.perf_counter()
        step = model(step.logits[:, -1:].argmax(2), past_key_values=step.past_key_values)
        times.append(time.perf_counter() - start)
    perplexity, typical = torch.stack(losses).mean().exp(), sorted(times)[NEW_TOKENS // 2]
    return (
        f"perplexity {perplexity:.2f}, prompt {windows.shape[1] / prompt:.0f} tokens/s, then {1 / typical:.1f} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "formats", nargs="*", default=["stock", "bf16", "fp8-row", "int4"], help="'bf16' is patched, and 'stock' is not"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens of Python's reference manual")
    options = parser.parse_args()

    text = topics["execmodel"] + topics["objects"] + topics["types"]
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, WINDOW, WINDOW)[: options.windows]
    stock = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    for format in options.formats:
        model = copy.deepcopy(stock)
        if format != "stock":
            tw.patch(model, quantize=None if format == "bf16" else format)
        with torch.inference_mode():
            print(f"{format}: {measure(model, windows)}", flush=True)


if __name__ == "__main__":
    main()
