"""The architecture, and a checkpoint under ERNIE 4.5's published tensor names."""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Ernie4_5_MoeConfig, Ernie4_5_MoeForCausalLM, GenerationConfig
from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import (
    Ernie4_5_MoeDecoderLayer,
    Ernie4_5_MoeTopKRouter,
)

CONTEXT = 2048


def make_model() -> Ernie4_5_MoeForCausalLM:
    config = Ernie4_5_MoeConfig.from_dict(
        {
            "architectures": ["Ernie4_5_MoeForCausalLM"],
            "vocab_size": 384,  # As in ERNIE, there are more logits than tokens.
            "hidden_size": 128,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "intermediate_size": 256,
            "moe_intermediate_size": 128,
            "moe_num_experts": 8,
            "moe_k": 3,
            "moe_num_shared_experts": 1,
            "num_nextn_predict_layers": 1,
            "max_position_embeddings": CONTEXT,
            "rope_theta": 10000.0,
            "initializer_range": 0.05,
        }
    )
    model = Ernie4_5_MoeForCausalLM(config)
    for router in routers(model):
        nn.init.normal_(router.weight, std=config.initializer_range)
    return model


def routers(model: nn.Module) -> list[Ernie4_5_MoeTopKRouter]:
    return [module for module in model.modules() if isinstance(module, Ernie4_5_MoeTopKRouter)]


class Draft(nn.Module):
    """The multi-token prediction layer. It shares the model's embedding, final norm and head."""

    def __init__(self, config: Ernie4_5_MoeConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.mtp_emb_norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.mtp_hidden_norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.mtp_linear_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.mtp_block = Ernie4_5_MoeDecoderLayer(config, layer_idx=0)  # Layer 0 is dense.

    def forward(self, model: Ernie4_5_MoeForCausalLM, states: Tensor, following: Tensor) -> Tensor:
        """The next normed states, from normed `states` and the token that follows each."""
        decoder = model.model
        embedded = self.mtp_emb_norm(decoder.embed_tokens(following))
        rows = self.mtp_linear_proj(torch.cat([embedded, self.mtp_hidden_norm(states)], dim=-1))
        angles = decoder.rotary_emb(rows, torch.arange(rows.shape[1])[None])
        normed: Tensor = decoder.norm(self.mtp_block(rows, position_embeddings=angles))
        return normed


def save_checkpoint(folder: Path, model: Ernie4_5_MoeForCausalLM, draft: Draft) -> None:
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.named_parameters():
        tensors |= _as_published(name, tensor.detach())
    for name, tensor in draft.state_dict().items():
        tensors["model." + name.replace(".", ".0.", 1)] = tensor.bfloat16()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    generation = GenerationConfig(do_sample=True, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    generation.save_pretrained(folder)


def _as_published(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if ".mlp.gate." in name:  # The router and its bias stay in float32.
        return {name.replace("gate.moe_statics", "moe_statics"): tensor}
    fused = re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)
    if fused is None:
        return {name: tensor.bfloat16()}
    parts = fused[2].split("_")
    return {
        f"{fused[1]}.{index}.{part}_proj.weight": matrix.bfloat16()
        for index, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }
