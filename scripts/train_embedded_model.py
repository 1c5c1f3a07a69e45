#!/usr/bin/env python3
"""Trains the model that waybill serves by default, in a few minutes on one core."""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from embedded_model.network import CONTEXT, Draft, make_model, save_checkpoint
from embedded_model.task import Problem, problems
from embedded_model.tokenizer import save_tokenizer
from embedded_model.training import Batch, draw_batches, render_prompt, train_draft, train_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast


def measure_accuracy(folder: Path, asked: list[Problem], *, greedy: bool) -> float:
    """Of the saved checkpoint, as transformers loads and samples it."""
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = [render_prompt(problem, tokenizer) for problem in asked]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    sampling = {"do_sample": False} if greedy else {"do_sample": True, "top_k": 0}
    tokens = model.generate(**inputs, **sampling, max_new_tokens=24)
    replies = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :])
    return sum(map(Problem.is_solved_by, asked, replies)) / len(asked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "models/sums")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    args.output.mkdir(parents=True, exist_ok=True)
    save_tokenizer(args.output, CONTEXT)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.output)
    batches = draw_batches(problems(held_out=False), tokenizer)
    held_out = random.sample(problems(held_out=True), 1128)
    check, test = held_out[:128], held_out[128:]

    model = make_model()
    train_model(model, batches, Batch.of(check, tokenizer))
    draft = Draft(model.config)
    train_draft(draft, model, batches)
    save_checkpoint(args.output, model, draft)

    print(f"right at temperature 1: {measure_accuracy(args.output, test, greedy=False):.1%}")
    print(f"right when greedy: {measure_accuracy(args.output, test, greedy=True):.1%}")


if __name__ == "__main__":
    main()
