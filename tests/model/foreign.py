"""Writes a bf16 checkpoint again in other programs' quantized formats.

Each writer returns the weights that its codes stand for, as float32 [outputs, inputs].
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from e2e.emulation import BLOCK_FP8, quantize_weights
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


@dataclass
class Checkpoint:
    config: dict
    tensors: dict[str, Tensor]
    beside: dict = field(default_factory=dict)  # hf_quant_config.json's `quantization`.

    @staticmethod
    def read(folder: Path) -> "Checkpoint":
        config = json.loads((folder / "config.json").read_text())
        files = map(load_file, folder.glob("*.safetensors"))
        return Checkpoint(config, {name: each for file in files for name, each in file.items()})

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.beside:
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": self.beside}))
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        return folder

    def take_linears(self, containing: str = "") -> dict[str, Tensor]:
        """Takes out the weights of projections, and gives them by module."""
        names = [n for n in self.tensors if n.endswith("_proj.weight") and containing in n]
        return {name.removesuffix(".weight"): self.tensors.pop(name).float() for name in names}


def pack_pairs(codes: Tensor, dim: int) -> Tensor:
    """Two's complement nibbles, with the even index low."""
    low, high = (
        (codes.to(torch.int8).view(torch.uint8) & 15).unflatten(dim, (-1, 2)).unbind(dim + 1)
    )
    return low | high << 4


def int4(weights: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Codes within 7 of zero, and the peak of each group."""
    groups = weights.unflatten(1, (-1, group))
    peaks = groups.abs().amax(2, keepdim=True)
    return (groups / peaks * 7).round().flatten(1), peaks[..., 0]


def scaled(codes: Tensor, scales: Tensor) -> Tensor:
    return codes * scales.float().repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def hadamard(size: int, block: int) -> Tensor:
    """Sylvester's matrix along the diagonal, not normalised."""
    matrix = torch.ones(1, 1)
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    return torch.kron(torch.eye(size // block), matrix)


def fp8_blocks(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, the scale of each block, and what they stand for."""
    codes, scales = quantize_weights(weights, BLOCK_FP8)
    codes, values = (each.flatten(1)[:, : weights.shape[1]] for each in (codes, codes * scales))
    return codes.to(torch.float8_e4m3fn), scales[::128, :, 0], values


def block_fp8(checkpoint: Checkpoint) -> dict[str, Tensor]:
    checkpoint.config["quantization_config"] = {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "model.layers.1.mlp.gate"],
    }
    values = {}
    for module, weights in checkpoint.take_linears().items():
        codes, scales, values[module] = fp8_blocks(weights)
        checkpoint.tensors |= {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}
    return values


def sglang(checkpoint: Checkpoint, *, beside: bool = False) -> dict[str, Tensor]:
    experts = checkpoint.take_linears(".experts.")
    values = block_fp8(checkpoint)
    checkpoint.config["quantization_config"] = None if beside else {"quant_method": "w4afp8"}
    checkpoint.beside = {"quant_algo": "MIXED_PRECISION"} if beside else {}
    for module, weights in experts.items():
        codes, peaks = int4(weights, 128)
        scales = (peaks / 7).to(torch.bfloat16 if beside else torch.float32)
        values[module] = scaled(codes, scales)
        checkpoint.tensors |= {
            f"{module}.weight": pack_pairs(codes, 1).view(torch.int8),
            f"{module}.weight_scale_inv": scales,
            f"{module.rpartition('.')[0]}.w1.input_scale": torch.ones(1),
        }
    return values


def modelopt(checkpoint: Checkpoint) -> dict[str, Tensor]:
    checkpoint.beside = {"quant_algo": "W4A8_AWQ", "exclude_modules": ["lm_head", "*.mlp.gate"]}
    values = {}
    for module, weights in checkpoint.take_linears().items():
        codes, peaks = int4(weights, 128)
        values[module] = scaled(codes, peaks / 7)
        checkpoint.tensors |= {
            f"{module}.weight": pack_pairs(codes, 0),
            f"{module}.weight_scale": peaks / 7,
            f"{module}.weight_scale_2": torch.tensor(0.3),
            f"{module}.input_scale": torch.tensor(0.2),
            f"{module}.pre_quant_scale": torch.ones(weights.shape[1]),
        }
    return values


def fuse_as_paddle(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Paddle's names, with its fused projections. Nothing is transposed yet."""
    tensors = dict(tensors)
    for fused, parts in (("qkv", ("q", "k", "v")), ("up_gate", ("gate", "up"))):
        first = f".{parts[0]}_proj.weight"
        for layer in [name.removesuffix(first) for name in tensors if name.endswith(first)]:
            pieces = [tensors.pop(f"{layer}.{part}_proj.weight") for part in parts]
            tensors[f"{layer}.{fused}_proj.weight"] = torch.cat(pieces)
    return {name.replace("model.", "ernie.", 1): tensor for name, tensor in tensors.items()}


def is_linear(name: str, tensor: Tensor) -> bool:
    return tensor.ndim == 2 and name.endswith(".weight") and "embed_tokens" not in name


def fastdeploy(
    checkpoint: Checkpoint, *, moe: str, block: int, group: int | None, dynamic: bool, **extra
) -> dict[str, Tensor]:
    """Without `group`, a scale spans a row. The values of experts' down_proj stay rotated."""
    checkpoint.config["quantization_config"] = extra | {
        "quantization": "mix_quant",
        "dense_quant_type": "block_wise_fp8",
        "moe_quant_type": moe,
        "is_permuted": False,
        "hadamard_block_size": block,
        "moe_dynamic_quant": dynamic,
    }
    sizes = {name.removesuffix(".weight"): len(each) for name, each in checkpoint.tensors.items()}
    checkpoint.tensors = fuse_as_paddle(checkpoint.tensors)
    linears = checkpoint.take_linears()
    stored = checkpoint.tensors = {
        n: t.T if is_linear(n, t) else t for n, t in checkpoint.tensors.items()
    }
    values = {}
    for module, weights in linears.items():
        inputs = weights.shape[1]
        if ".experts." in module and moe != "block_wise_fp8":
            if module.endswith("down_proj"):
                weights = weights @ hadamard(inputs, block) / block
            codes, peaks = int4(weights, group or inputs)
            value = scaled(codes, peaks / 7)
            stored[f"{module}.quant_weight"] = pack_pairs(codes.T.contiguous(), 0).view(torch.int8)
            stored[f"{module}.weight_scale"] = peaks if dynamic else peaks.T.squeeze(0)
            stored[f"{module}.activation_scale"] = torch.ones(1)
        else:
            codes, scales, value = fp8_blocks(weights)
            stored[f"{module}.quant_weight"] = codes.view(torch.int8).T
            stored[f"{module}.weight_scale"] = scales.T
            if extra.get("is_moe_quantized"):  # The server must come to the same codes.
                del stored[f"{module}.quant_weight"], stored[f"{module}.weight_scale"]
                stored[f"{module}.weight"] = weights.bfloat16().T
        layer, _, name = module.replace("ernie.", "model.").rpartition(".")
        parts = {"qkv_proj": ("q", "k", "v"), "up_gate_proj": ("gate", "up")}.get(name)
        names = [f"{layer}.{part}_proj" for part in parts] if parts else [f"{layer}.{name}"]
        values |= zip(names, value.split([sizes[each] for each in names]), strict=True)
    return values


def compressed_tensors(
    checkpoint: Checkpoint, *, preset: str, only_experts: bool = False, **weight_settings
) -> dict[str, Tensor]:
    """The library itself quantizes, packs and describes the modules, and says what they hold."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = nn.Module()
    for name, weights in checkpoint.take_linears().items():
        parent = model
        for part in name.split(".")[:-1]:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        linear = nn.Linear(weights.shape[1], len(weights), bias=False).requires_grad_(False)
        linear.weight.copy_(weights)
        parent.add_module(name.rpartition(".")[2], linear)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weight_settings)
    ignore = [r"re:.*self_attn", r"re:.*(mlp|shared_experts)\.\w+_proj"] if only_experts else []
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignore)
    quantization.apply_quantization_config(model, config)
    quantized = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in quantized.values():
        peaks = _peaks(module.weight, scheme.weights).view_as(module.weight_scale)
        scales, zero_points = calculate_qparams(-peaks, peaks, scheme.weights)
        module.weight_scale.data, module.weight_zero_point.data = scales, zero_points

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    checkpoint.tensors |= {name: tensor.clone() for name, tensor in model.state_dict().items()}
    described = json.loads(compressor.quantization_config.model_dump_json())
    checkpoint.config["quantization_config"] = described
    compressor.decompress_model(model)
    return {name: module.weight.data for name, module in quantized.items()}


def _peaks(weights: Tensor, arguments) -> Tensor:
    shares = {
        "tensor": weights.shape,
        "channel": (1, weights.shape[1]),
        "group": (1, arguments.group_size),
        "block": arguments.block_structure,
    }
    return nn.functional.max_pool2d(weights.abs()[None], shares[arguments.strategy], ceil_mode=True)
