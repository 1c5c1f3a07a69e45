"""The routers of `transformers` that can be replayed, and how each weighs the experts it is given.

Selection biases and group limits only choose experts, so they play no part here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Family:
    weigh: Callable[[Any, Tensor, Tensor], Tensor]  # Takes the router, its logits and the experts.
    order: int = 1  # Of the router's outputs: (logits, weights, experts), or -1 for the reverse.


def _softmax(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.gather(-1, experts).softmax(-1)  # Unlike a quotient, it cannot be 0 / 0.
    return logits.softmax(-1).gather(-1, experts)


def _ernie(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    scores = logits.softmax(-1).gather(-1, experts)
    return scores / scores.sum(-1, keepdim=True).clamp(min=router.norm_min)


def _glm(router: Any, logits: Tensor, experts: Tensor) -> Tensor:
    scores = logits.sigmoid().gather(-1, experts)
    if router.norm_topk_prob:
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    return scores * float(router.routed_scaling_factor)


_FAMILIES = {
    "Ernie4_5_MoeTopKRouter": Family(_ernie),
    "Ernie4_5_VLMoeMoeTopKRouter": Family(_ernie),
    "Glm4MoeTopkRouter": Family(_glm),
    "GraniteMoeTopKRouter": Family(_softmax, order=-1),
    "Qwen3MoeTopKRouter": Family(_softmax),
}


def family_of(module: nn.Module) -> Family | None:
    """Looks at base classes too, since sharding gives a module a subclass of its own."""
    names = (base.__name__ for base in type(module).__mro__)
    return next((_FAMILIES[name] for name in names if name in _FAMILIES), None)


def find_routers(model: nn.Module) -> dict[str, Any]:
    """Each router under its name, in order. A dense model has none."""
    return {name: module for name, module in model.named_modules() if family_of(module)}


def places_of(model: nn.Module) -> dict[Any, tuple[int, int]]:
    """Each router's MoE layer, and its group of experts: 1 for ERNIE VL's image experts, else 0."""
    places = {}
    layer = -1
    for name, router in find_routers(model).items():
        group = int(".vision_moe." in name)
        layer += 1 - group
        places[router] = layer, group
    return places
