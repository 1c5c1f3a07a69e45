"""Routing replay in transformers: each router takes its experts from a trace.

Only the choice is replayed. The gate weights come from the model's own logits, so a gradient still
reaches the router.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def routers(model: nn.Module) -> list[nn.Module]:
    """One for each MoE layer, in order."""
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def gate_weights(config: PreTrainedConfig, logits: Tensor, experts: Tensor) -> Tensor:
    """The weights of `experts` [tokens, top-k]. Selection biases and groups play no part."""
    scores = logits.sigmoid() if config.model_type == "glm4_moe" else logits.softmax(-1)
    weights = scores.gather(-1, experts)
    if getattr(config, "norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True).clamp(
            min=getattr(config, "moe_norm_min", 1e-20)
        )
    return weights * getattr(config, "routed_scaling_factor", 1.0)


def in_family_order(config: PreTrainedConfig, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A router returns (logits, weights, experts), but Granite's returns them in reverse."""
    return outputs[::-1] if config.model_type == "granitemoe" else outputs


@contextmanager
def forced_routes(model: PreTrainedModel, trace: Tensor) -> Iterator[list[Tensor]]:
    """Makes `model` follow `trace`, which is [tokens, MoE layers, top-k] with the batch flattened.

    Yields a list to which each router adds its float32 logits as it runs.
    """
    seen: list[Tensor] = []

    def replay(experts: Tensor, router: nn.Module, inputs: tuple, outputs: tuple) -> tuple:
        logits, own_weights, _ = in_family_order(model.config, outputs)
        seen.append(logits.float())
        weights = gate_weights(model.config, logits.float(), experts).to(own_weights.dtype)
        return in_family_order(model.config, (logits, weights, experts))

    layers = trace.to(model.device, torch.long).unbind(1)
    with ExitStack() as hooks:
        for router, experts in zip(routers(model), layers, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(replay, experts.contiguous())))
        yield seen
