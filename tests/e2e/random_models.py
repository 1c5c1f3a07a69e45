"""Models with random weights, in which a misplaced tensor or a skipped step shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

# No width is a multiple of 128, and some span several groups of that size.
TINY = {
    "vocab_size": 301,
    "hidden_size": 200,
    "intermediate_size": 264,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 48,
    "max_position_embeddings": 256,
}


def make_model(model_type: str, settings: dict, device: str = "cpu") -> PreTrainedModel:
    """A seeded bf16 model."""
    config = AutoConfig.for_model(model_type, **deepcopy(settings))  # It edits nested ones.
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        )
    return randomize(model)


def randomize(model: PreTrainedModel) -> PreTrainedModel:
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(*_distribution(name, tensor))
    return model.eval().requires_grad_(False)


@contextmanager
def damped(model: PreTrainedModel, *, routed: float, others: float) -> Iterator[dict[str, Tensor]]:
    """Scales what routed experts and other branches add to the residual, by powers of two.

    Quantizing activations magnifies the least difference between two implementations, until after
    a few layers their rounding errors are unrelated. A residual that outweighs the branches slows
    that down. Yields the tensors that changed.
    """
    tensors = {n: t for n, t in model.named_parameters() if ".o_proj" in n or ".down_proj" in n}
    gains = {name: routed if ".experts." in name else others for name in tensors}
    for name, tensor in tensors.items():
        tensor *= gains[name]
    try:
        yield tensors
    finally:
        for name, tensor in tensors.items():
            tensor /= gains[name]


def _distribution(name: str, tensor: Tensor) -> tuple[float, float]:
    """Keeps activations near 1 and logits near 2, at any width."""
    width = tensor.shape[-1]
    name = name.replace(".language_model.", ".")
    if name.endswith("e_score_correction_bias"):
        return 7.0, 0.5 / width  # The offset changes no choice, unless it is rounded to bf16.
    if name.endswith("bias"):
        return 0.0, 0.2
    if name == "model.norm.weight":
        return 0.0, 2 / width**0.5  # With one sign, a tied head would only predict its own input.
    if name.endswith(("norm.weight", "norm1.weight", "norm2.weight", "ln.weight")):
        return 1.0, 0.3
    if name in ("model.embed_tokens.weight", "lm_head.weight"):
        return 0.0, 1.0
    return 0.0, width**-0.5
