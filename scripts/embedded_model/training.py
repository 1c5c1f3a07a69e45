"""Trains the model until it is right half the time, and then its draft layer."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import Ernie4_5_MoeForCausalLM, PreTrainedTokenizerBase
from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import Ernie4_5_MoeTopKRouter

from embedded_model.network import Draft, routers
from embedded_model.task import Problem

BATCH_SIZE = 32
LEARNING_RATE = 2e-3
WARM_UP_STEPS = 30
BIAS_RATE = 0.01
TARGET_ACCURACY = 0.5
DRAFT_STEPS = 200
DRAFT_DEPTH = 2


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [problems, positions], padded on the right.
    in_answer: Tensor  # Which of them the model is to write.

    @staticmethod
    def of(problems: list[Problem], tokenizer: PreTrainedTokenizerBase) -> "Batch":
        tokens, in_answer = [], []
        for problem in problems:
            prompt = tokenizer.encode(render_prompt(problem, tokenizer))
            answer = tokenizer.encode(problem.answer + tokenizer.eos_token)
            tokens.append(torch.tensor(prompt + answer))
            in_answer.append(torch.arange(len(prompt + answer)) >= len(prompt))
        return Batch(
            pad_sequence(tokens, batch_first=True), pad_sequence(in_answer, batch_first=True)
        )


def render_prompt(problem: Problem, tokenizer: PreTrainedTokenizerBase) -> str:
    messages = [{"role": "user", "content": problem.question}]
    return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def draw_batches(problems: list[Problem], tokenizer: PreTrainedTokenizerBase) -> Iterator[Batch]:
    while True:
        yield Batch.of(random.sample(problems, BATCH_SIZE), tokenizer)


class Optimizer:
    """Muon for the plain linear layers; AdamW, which is cheaper, for experts and the rest."""

    def __init__(self, module: nn.Module) -> None:
        self.parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        linear = [p for name, p in self.parameters.items() if name.endswith("_proj.weight")]
        rest = [p for name, p in self.parameters.items() if not name.endswith("_proj.weight")]
        self.optimizers = [
            torch.optim.Muon(linear, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, betas=(0.9, 0.98), fused=True),
        ]

    def step(self, loss: Tensor, rate: float) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters.values(), 1.0)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()


def train_model(model: Ernie4_5_MoeForCausalLM, batches: Iterator[Batch], check: Batch) -> None:
    """Stops when a sampled answer to a problem of `check` is right half the time."""
    hooks = [router.register_forward_hook(_balance_load) for router in routers(model)]
    optimizer = Optimizer(model)
    accuracy = 0.0
    for step, batch in enumerate(batches, start=1):
        # Slowing down near the target leaves a settled model, whose only errors are of arithmetic.
        rate = LEARNING_RATE * min(step / WARM_UP_STEPS, 1 - 1.6 * accuracy)
        optimizer.step(_answer_losses(model, batch).mean(), rate)
        if step % (3 if accuracy > 0.3 else 25) == 0:
            with torch.no_grad():
                accuracy = float((-_answer_losses(model, check)).exp().mean())
            print(f"step {step}: right {accuracy:.1%} of the time", flush=True)
            if accuracy >= TARGET_ACCURACY:
                break
    for hook in hooks:
        hook.remove()


def train_draft(draft: Draft, model: Ernie4_5_MoeForCausalLM, batches: Iterator[Batch]) -> None:
    """Teaches the draft the frozen model's distribution, for each of several chained drafts."""
    model.requires_grad_(False)
    optimizer = Optimizer(draft)
    for step, batch in enumerate(itertools.islice(batches, DRAFT_STEPS)):
        states = model.model(batch.tokens[:, :-1], use_cache=False).last_hidden_state
        targets = model.lm_head(states).softmax(-1)
        losses = []
        for depth in range(1, DRAFT_DEPTH + 1):
            states = draft(model, states[:, :-1], batch.tokens[:, depth:-1])
            wanted = batch.in_answer[:, depth + 1 :]
            losses.append(cross_entropy(model.lm_head(states[wanted]), targets[:, depth:][wanted]))
        optimizer.step(torch.stack(losses).sum(), 2 * LEARNING_RATE * (1 - step / DRAFT_STEPS))


def _answer_losses(model: Ernie4_5_MoeForCausalLM, batch: Batch) -> Tensor:
    """Minus the log-probability of each whole answer."""
    logits = model(batch.tokens[:, :-1], use_cache=False).logits
    targets = batch.tokens[:, 1:]
    losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return (losses.view_as(targets) * batch.in_answer[:, 1:]).sum(dim=1)


def _balance_load(router: Ernie4_5_MoeTopKRouter, _: object, output: tuple[Tensor, ...]) -> None:
    """Moves the selection bias toward idle experts, which needs no auxiliary loss."""
    if torch.is_grad_enabled():
        load = output[2].flatten().bincount(minlength=router.num_experts).float()
        router.moe_statics.e_score_correction_bias.add_(BIAS_RATE * (1 - load / load.mean()))
