"""The quantization schemes and waybill's rounding points, written again in plain PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu
from transformers import AttentionInterface, PreTrainedModel

GROUP = 128
PAGE, SEGMENT = 64, 256  # Of keys, in the GPU's attention.
LARGEST_CODE = {"e4m3": 448.0, "int8": 127.0}


@dataclass(frozen=True)
class Scheme:
    """A span is what shares a scale: a group of 128 inputs, a row, or a block of 128 groups."""

    weight: str = "bf16"
    weight_span: str = "group"
    activation: str = "bf16"
    activation_span: str = "group"
    rotated: bool = False


BLOCK_FP8 = Scheme("e4m3", "block", "e4m3", "group")
ROW_FP8 = Scheme("e4m3", "row", "e4m3", "row")
W4AFP8 = Scheme("int4", "group", "e4m3", "row", rotated=True)
W4A8 = Scheme("int4", "group", "int8", "group", rotated=True)
W8A8 = replace(W4A8, weight="int8")
WINT8 = Scheme("int8")

# The schemes of routed experts and of dense layers, by what follows --quantization.
QUANTIZATIONS = {
    "block_wise_fp8": (BLOCK_FP8, BLOCK_FP8),
    "wfp8afp8": (ROW_FP8, ROW_FP8),
    "w4afp8": (W4AFP8, BLOCK_FP8),
    "w4afp8 --quant-group-size 128": (replace(W4AFP8, activation_span="group"), BLOCK_FP8),
    "w4a8": (W4A8, W8A8),
    "w8a8": (W8A8, W8A8),
    "wint8": (WINT8, WINT8),
    "wint4": (Scheme("int4", rotated=True), WINT8),
}


def to_bf16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def quantize_weights(weights: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Codes [outputs, groups, 128], and the scales that broadcast over them."""
    groups = _in_groups(weights, scheme.rotated) / (GROUP if scheme.rotated else 1)
    if scheme.weight == "int4":
        return _quantize_int4(groups)
    return _quantize(groups, scheme.weight, scheme.weight_span, floor=2.0**-100)


def quantize_rows(rows: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    groups = _in_groups(rows, scheme.rotated)
    return _quantize(groups, scheme.activation, scheme.activation_span, floor=1e-4)


def multiply(rows: Tensor, weights: Tensor, scheme: Scheme) -> Tensor:
    """rows @ weights.T, before the result is rounded."""
    left, right = (
        torch.mul(*quantize_rows(rows, scheme)),
        torch.mul(*quantize_weights(weights, scheme)),
    )
    return left.flatten(1) @ right.flatten(1).T


def combine(output_of: Callable[[int], Tensor], begin: int, end: int) -> Tensor:
    """Sums the outputs of experts [begin, end) by halves, rounding every sum."""
    if end - begin == 1:
        return to_bf16(output_of(begin))
    middle = (begin + end) // 2
    return to_bf16(combine(output_of, begin, middle) + combine(output_of, middle, end))


def softmax_with_bf16_terms(scores: Tensor) -> Tensor:
    """The GPU rounds each term relative to the peak of its segment's first page.

    It rescales the terms afterwards, and sums them unrounded. It also raises that level for a term
    of over 2**32, which is left out here.
    """
    keys = scores.shape[-1]
    padded = pad(scores, (0, -keys % SEGMENT), value=-torch.inf)
    pages = padded.unflatten(-1, (-1, SEGMENT // PAGE, PAGE))
    peaks = pages[..., :1, :].amax(-1, keepdim=True).clamp(min=-1e30)
    terms = to_bf16((pages - peaks).exp())
    shares = terms * (peaks - scores.logsumexp(-1)[..., None, None, None]).exp()
    return shares.flatten(-3)[..., :keys]


@contextmanager
def emulating(
    model: PreTrainedModel, experts: Scheme, dense: Scheme, backend: str
) -> Iterator[None]:
    """Makes a float32 model quantize and round as that back end does, one sequence at a time."""
    forwards = {model.lm_head: lambda rows: to_bf16(rows) @ model.lm_head.weight.T}
    for name, module in model.model.layers.named_modules():
        if isinstance(module, nn.Linear):
            rounded_input = name.endswith(("o_proj", "down_proj"))
            forwards[module] = partial(_run_linear, module, dense, rounded_input)
        elif name.endswith(".experts"):
            forwards[module] = partial(_run_experts, module, experts)
    AttentionInterface.register("rounded", partial(_attend, backend))
    attention, model.config._attn_implementation = model.config._attn_implementation, "rounded"
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        model.config._attn_implementation = attention
        for module in forwards:
            del module.forward


def _in_groups(matrix: Tensor, rotated: bool) -> Tensor:
    groups = pad(matrix, (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    for stride in (1, 2, 4, 8, 16, 32, 64) if rotated else ():
        u, v = groups.unflatten(2, (-1, 2, stride)).unbind(3)
        groups = torch.stack((u + v, u - v), dim=3).flatten(2)
    return groups


def _quantize(groups: Tensor, element: str, span: str, floor: float) -> tuple[Tensor, Tensor]:
    if element == "bf16":
        return to_bf16(groups), groups.new_ones(())
    peaks = groups.abs().amax(dim=(1, 2) if span == "row" else 2, keepdim=True).clamp(min=floor)
    if span == "block":
        peaks = torch.cat([block.amax(dim=0).expand_as(block) for block in peaks.split(GROUP)])
    largest = torch.full_like(peaks, LARGEST_CODE[element])  # A tensor, for a true division.
    scaled = groups * (largest / peaks)
    return to_e4m3(scaled).float() if element == "e4m3" else scaled.round(), peaks * (1 / largest)


def _quantize_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Requires that no group is all zeros."""
    peaks = groups.gather(2, groups.abs().argmax(dim=2, keepdim=True))
    grid = (groups * (-4096 / peaks)).round()
    levels = torch.tensor([7.5, 8.25, 9, 9.75], device=groups.device).view(-1, 1, 1, 1)
    tried = (grid * (levels / 4096)).round().clamp(-8, 7)
    dots = (grid * tried).sum(dim=3, keepdim=True)
    best = (dots * dots / tried.square().sum(dim=3, keepdim=True)).argmax(dim=0, keepdim=True)
    energy = grid.square().sum(dim=2, keepdim=True, dtype=torch.float64).float()
    scales = energy / dots.take_along_dim(best, dim=0)[0] * (peaks / -4096)
    return tried.take_along_dim(best, dim=0)[0], scales


def _run_linear(linear: nn.Linear, scheme: Scheme, rounded_input: bool, rows: Tensor) -> Tensor:
    flat = (to_bf16(rows) if rounded_input else rows).flatten(0, -2)
    result = multiply(flat, linear.weight, scheme).unflatten(0, rows.shape[:-1])
    return to_bf16(result if linear.bias is None else result + linear.bias)


def _run_experts(
    experts: nn.Module, scheme: Scheme, rows: Tensor, routes: Tensor, weights: Tensor
) -> Tensor:
    def output_of(expert: int) -> Tensor:
        output = torch.zeros_like(rows)
        tokens, choices = torch.where(routes == expert)
        if len(tokens) > 0:
            parts = experts.gate_up_proj[expert].chunk(2)
            gate, up = (to_bf16(multiply(rows[tokens], part, scheme)) for part in parts)
            down = multiply(to_bf16(silu(gate) * up), experts.down_proj[expert], scheme)
            output[tokens] = down * weights[tokens, choices, None]
        return output

    return combine(output_of, 0, experts.num_experts)


def _attend(backend: str, module, query, key, value, mask, *, scaling, **_) -> tuple[Tensor, None]:
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    scores = to_bf16(query) @ to_bf16(key).mT * scaling
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    shares = softmax_with_bf16_terms(scores) if backend == "cuda" else scores.softmax(-1)
    return (shares @ value).transpose(1, 2), None
