"""What `transformers` makes of rollouts, with their traces or without."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from waybill import overlap, replay
from waybill.accuracy.rollouts import Rollout, SuiteError
from waybill.comparison import common_experts


@dataclass(frozen=True)
class Agreement:
    kl: float  # From the server to the reference, for each output token.
    rerouted_cells: float  # The share of (token, layer) pairs that ran other experts,
    rerouted_tokens: float  # and of tokens that did so in any layer.
    least_overlap: float  # Of the routers' own choices with the trace, in the worst layer.


def load(name: str, dtype: str, device: str) -> Any:
    logging.disable_progress_bar()
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (ImportError, OSError, ValueError) as error:
        raise SuiteError(f"transformers cannot load {name}: {error}") from error
    return model.to(device).eval()


@torch.no_grad()
def compare(model: Any, rollouts: Sequence[Rollout], *, force: bool) -> Agreement:
    ran: list[torch.Tensor] = []
    own, taken, divergences = [], [], []
    with ExitStack() as hooks:
        # The experts' own arguments tell what ran, whatever `replay` believes.
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hook = module.register_forward_pre_hook(lambda _, args: ran.append(args[1].cpu()))
                hooks.enter_context(hook)
        for rollout in rollouts:
            ran.clear()
            tokens = torch.tensor([rollout.tokens[:-1]], device=model.device)
            with replay(model, rollout.trace, force=force) as routes:
                output = model(tokens, use_cache=False, logits_to_keep=len(rollout.top_ids))
            own += routes.own_routes()
            taken.append(torch.stack(ran, dim=1))
            divergences.append(_divergence(rollout, output.logits[0]))
    served = np.concatenate([rollout.trace for rollout in rollouts])
    rerouted = ~common_experts(served, torch.cat(taken)).all(-1)
    return Agreement(
        kl=float(torch.cat(divergences).mean()),
        rerouted_cells=float(rerouted.mean()),
        rerouted_tokens=float(rerouted.any(-1).mean()),
        least_overlap=float(overlap(served, np.concatenate(own)).min()),
    )


def _divergence(rollout: Rollout, logits: torch.Tensor) -> torch.Tensor:
    """The sum of p log(p / q) - p + q over the server's likeliest tokens.

    Over all tokens that is the KL. No term is negative, so a part of them is a lower bound.
    """
    served = torch.from_numpy(rollout.top_logprobs)
    ours = logits.cpu().double().log_softmax(-1).gather(-1, torch.from_numpy(rollout.top_ids))
    return (served.exp() * (served - ours - 1) + ours.exp()).sum(-1)
