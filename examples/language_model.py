"""Measure AdamW's memory of a corrupted batch, early in fine-tuning distilgpt2 on synthetic weather reports.

A is a batch of sentences, and A′ the same with some tokens replaced at random. Needs the extra `language`.

python examples/language_model.py
"""

import argparse
import itertools
import random

import torch
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM, AutoTokenizer

import backflow

Example = dict[str, torch.Tensor]

MODEL_NAME, VOCABULARY_SIZE = "distilbert/distilgpt2", 50_257
SENTENCE_PARTS = (
    ("On Monday", "By noon", "After a quiet night", "Late in the week", "Tomorrow", "Before the sun is up"),
    ("fog", "heavy rain", "a cold wind", "light snow", "a band of thunderstorms", "dry air"),
    ("will reach", "should clear from", "may linger over", "is expected to cross"),
    ("the coast.", "the northern hills.", "the valley and its farms.", "the islands.", "most of the city."),
)


def make_reports(count: int) -> list[Example]:
    """Return sentences padded to one length. `attention_mask` excludes the padding from the distances."""
    sentences = random.Random(0).sample([" ".join(words) for words in itertools.product(*SENTENCE_PARTS)], count)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(sentences, padding=True, return_tensors="pt")
    return [
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
        for tokens, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]


def fine_tune_model(
    dataset: list[Example], steps: int, batch_size: int
) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for _ in range(steps):
        rows = torch.randperm(len(dataset))[:batch_size]
        model(**default_collate([dataset[row] for row in rows])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def corrupt_example(example: Example) -> Example:
    tokens = example["input_ids"]
    noise = torch.randint_like(tokens, VOCABULARY_SIZE)
    return example | {"input_ids": torch.where(torch.rand(len(tokens)) < 0.25, noise, tokens)}


def main(arguments: list[str] | None = None) -> backflow.Result:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8, help="fine-tuning steps before the measurement")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--k", type=int, default=2, help="steps in each phase")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--probe", type=int, default=8, help="number of held-out sentences")
    options = parser.parse_args(arguments)

    examples = make_reports(options.probe + 256)
    probe, dataset = default_collate(examples[: options.probe]), examples[options.probe :]
    model, optimizer = fine_tune_model(dataset, options.steps, options.batch_size)
    draw = backflow.draw_from(dataset, a_prime=corrupt_example, batch_size=options.batch_size, k=options.k)
    result = backflow.measure(
        model, optimizer, draw, probe, repeats=options.repeats, breaks=("none", "mean"), clip=1.0, progress=True
    )
    print(result)
    return result


if __name__ == "__main__":
    main()
