"""Scores text, generates and takes a training step with a pretrained model, before and after `tw.patch`.

Usage: python examples/patch_model.py [MODEL] [--text FILE] [--tokens N] [--new-tokens N] [--repeats N]

It runs in fp32, and exits with status 1 unless Tilewright's results match those of the model's stock attention.
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

TOLERANCE = 1e-4


def perplexity(model, tokens):
    with torch.no_grad():
        return math.exp(model(tokens, labels=tokens, use_cache=False).loss)


def generate(model, prompt, count):
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :]


def gradients(model, tokens):
    """The model stays in evaluation mode, because two implementations of dropout would drop different weights."""
    return torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))


def compare(name, model, task, repeats):
    """Runs `task` with stock attention and with ours, in turn. Prints the median times and returns both results."""
    results, times = {}, {tw.unpatch: [], tw.patch: []}
    for _ in range(repeats):
        for switch, seconds in times.items():
            switch(model)
            start = time.perf_counter()
            results[switch] = task()
            seconds.append(time.perf_counter() - start)
    stock, ours = map(statistics.median, times.values())
    print(f"{name}: stock {stock:.3f} s, Tilewright {ours:.3f} s ({stock / ours:.2f}x)")
    return results[tw.unpatch], results[tw.patch]


def report(matches, detail):
    print(f"  {'match' if matches else 'MISMATCH'}: {detail}")
    return matches


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="openai-community/gpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="default: the Python reference's chapter on objects")
    parser.add_argument("--tokens", type=int, default=1024, help="how much of the text to score and train on")
    parser.add_argument("--new-tokens", type=int, default=32, help="how many tokens to generate")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median time of")
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.new_tokens < 1 or arguments.repeats < 1:
        parser.error("--tokens must be at least 2, and --new-tokens and --repeats at least 1")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text: {arguments.text} is not a file")
    return arguments


def main():
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    text = arguments.text.read_text() if arguments.text else " ".join(topics["objects"].split())
    length = min(arguments.tokens, model.config.max_position_embeddings)
    tokens = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
    prompt = tokens[:, : math.ceil(tokens.shape[1] / 2)]
    print(f"{arguments.model}: {tokens.shape[1]} tokens; stock attention is {model.config._attn_implementation}")
    perplexity(model, prompt)  # Brings the weights into memory, which would otherwise count against stock attention.

    stock, ours = compare("Scoring", model, lambda: perplexity(model, tokens), arguments.repeats)
    checks = [report(math.isclose(ours, stock, rel_tol=TOLERANCE), f"perplexity {stock:.4f} and {ours:.4f}")]

    stock, ours = compare("Generating", model, lambda: generate(model, prompt, arguments.new_tokens), arguments.repeats)
    checks.append(report(torch.equal(ours, stock), repr(tokenizer.decode(ours))))

    stock, ours = compare("Training step", model, lambda: gradients(model, tokens), arguments.repeats)
    norm = torch.nn.utils.get_total_norm
    error = float(norm([a - b for a, b in zip(ours, stock, strict=True)]) / norm(stock))
    checks.append(report(error < TOLERANCE, f"the gradients' relative difference is {error:.1e}"))
    return 0 if all(checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
