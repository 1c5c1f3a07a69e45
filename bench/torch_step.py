"""Times one forward step of the ERNIE-4.5-21B-A3B shape in stock PyTorch, as a baseline.

Weights are random. A step is one CUDA graph from token ids to greedy next tokens: no scheduler,
paging or sampling. Needs an 80 GB Hopper card and torch 2.11. The faster attention backend wins.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

HIDDEN, HEADS, KV_HEADS, HEAD, VOCAB = 2560, 20, 4, 128, 103424
EXPERTS, TOP_K, WIDTH, SHARED, DENSE = 64, 6, 1536, 2 * 1536, 12288
# Each case is (sequences, new tokens of each, context including the new tokens).
CASES = {"1": (1, 1, 2048), "32": (32, 1, 2048), "256": (256, 1, 2048), "prefill": (1, 8192, 8192)}
# H100 SXM burst ceilings, as measured, in bytes and flops a second.
READ_RATE, BF16_RATE, FP8_RATE = 3.20e12, 795e12, 1506e12
EXPERT_BYTES = {"bf16": 2.0, "fp8": 1.0, "int4": 0.5 + 2 / 128}  # Per weight, scales included.

Rows = tuple[Tensor, Tensor | None]  # Values, with a scale for each row if they are FP8.
fused = partial(torch.compile, fullgraph=True, dynamic=False, options={"online_softmax": False})


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)


def quantize(x: Tensor, fp8: bool) -> Rows:
    scale = x.abs().amax(-1).float().clamp_min(1e-12) / 448
    return ((x / scale[..., None]).to(torch.float8_e4m3fn), scale) if fp8 else (x, None)


@dataclass
class Layer:
    norms: Tensor
    qkv: Tensor
    out: Tensor
    up: Tensor  # Gate and up of the dense FFN, or of the shared experts followed by the router.
    down: Tensor
    experts: tuple[Rows, Rows] | None


def make_layer(dense: bool, fp8: bool) -> Layer:
    # Small output projections keep tokens' residuals apart. With large ones, attention pulls
    # every token the same way and a few experts get all the traffic.
    read, write = partial(normal, std=HIDDEN**-0.5), partial(normal, std=0.1 * HIDDEN**-0.5)
    width, router = (DENSE, 0) if dense else (SHARED, EXPERTS)
    experts = (
        None
        if dense
        else (
            quantize(read(EXPERTS, 2 * WIDTH, HIDDEN), fp8),
            quantize(write(EXPERTS, HIDDEN, WIDTH), fp8),
        )
    )
    return Layer(
        1 + normal(2, HIDDEN, std=0.02),
        read((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN),
        write(HIDDEN, HEADS * HEAD),
        read(2 * width + router, HIDDEN),
        write(HIDDEN, width),
        experts,
    )


@fused
def add_norm(x: Tensor, delta: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    x = x + delta
    return x, x * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt().to(x.dtype) * weight


@fused
def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, slot: Tensor) -> Tensor:
    heads = qkv.view(*slot.shape[1:3], -1, HEAD)
    turned = heads * cos + heads.view(-1, 2).flip(-1).view_as(heads) * sin
    slot.copy_(torch.stack((turned[:, :, HEADS:-KV_HEADS], heads[:, :, -KV_HEADS:])))
    return turned[:, :, :HEADS].contiguous().transpose(1, 2)


@fused
def swiglu(h: Tensor, width: int, fp8: bool) -> Rows:
    return quantize(F.silu(h[:, :width]) * h[:, width : 2 * width], fp8)


@fused
def dispatch(x: Tensor, h: Tensor, fp8: bool) -> tuple[Rows, Tensor, Tensor, Tensor]:
    """Returns rows sorted by expert, each expert's end, and each choice's row and weight."""
    logits, ids = h[:, -EXPERTS:].topk(TOP_K, sorted=False)
    rank = (ids == torch.arange(EXPERTS, device=x.device)[:, None, None]).any(-1).cumsum(1)
    ends, tokens = rank[:, -1].cumsum(0), torch.arange(len(x), device=x.device)[:, None]
    place = ends[ids] - rank[ids, tokens]
    source = place.new_empty(place.numel()).index_put((place,), tokens)
    return quantize(x[source], fp8), ends.int(), place, logits.float().softmax(-1)


@fused
def combine(shared: Tensor, y: Tensor, place: Tensor, weights: Tensor) -> Tensor:
    return (shared + (y[place] * weights[..., None]).sum(1)).to(y.dtype)


def grouped(x: Rows, w: Rows, ends: Tensor) -> Tensor:
    if x[1] is None or w[1] is None:
        return torch._grouped_mm(x[0], w[0].mT, ends)
    return torch._scaled_grouped_mm(
        x[0], w[0].mT, x[1], w[1], ends, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def attend(q: Tensor, cache: Tensor, backend: SDPBackend) -> Tensor:
    keys, values = cache
    with sdpa_kernel(backend):
        out = F.scaled_dot_product_attention(
            q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=True
        )
    return out.transpose(1, 2).reshape(-1, HEADS * HEAD)


def graph_ms(work: Callable[[], object]) -> float:
    work()  # Compiles and tunes outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(marks))


def floor_ms(layers: list[Layer], case: str, touched: float, experts: str) -> float:
    """Sums, over the parts of a step, the longer of the time to read and the time to multiply."""
    batch, new, context = CASES[case]
    tokens, expert = batch * new, 3 * WIDTH * HIDDEN * (len(layers) - 1)
    dense = sum(w.numel() for la in layers for w in (la.qkv, la.out, la.up, la.down))
    keys = len(layers) * batch * context * HEAD
    parts = [
        (2 * dense, 2 * tokens * dense / BF16_RATE),
        (2 * VOCAB * HIDDEN, 2 * batch * VOCAB * HIDDEN / BF16_RATE),
        (4 * keys * KV_HEADS, 2 * keys * HEADS * (new + 1) / BF16_RATE),
        (
            touched * expert * EXPERT_BYTES[experts],
            2 * tokens * TOP_K * expert / (BF16_RATE if experts == "bf16" else FP8_RATE),
        ),
    ]
    return 1e3 * sum(max(size / READ_RATE, seconds) for size, seconds in parts)


@dataclass
class Timing:
    experts: str
    case: str
    ms: float
    tokens_per_second: float
    floor_ms: float
    int4_floor_ms: float
    experts_used: float  # This and the next two are means over the layers.
    experts_used_if_uniform: float
    busiest_expert_rows: float
    attention: str

    def __str__(self) -> str:
        return (
            f"{self.experts:4} {self.case:>7} {self.ms:8.3f} ms {self.tokens_per_second:7.0f} tok/s"
            f"  floor {self.floor_ms:6.2f} ms, with int4 experts {self.int4_floor_ms:6.2f}"
            f"  experts used {self.experts_used:4.1f}"
            f" (uniform {self.experts_used_if_uniform:4.1f}),"
            f" busiest {self.busiest_expert_rows:.0f} rows  {self.attention}"
        )


def run_case(layers: list[Layer], embedding: Tensor, case: str, experts: str) -> Timing:
    (batch, new, context), fp8 = CASES[case], experts == "fp8"
    caches = [normal(2, batch, KV_HEADS, context, HEAD) for _ in layers]
    tokens, zero = torch.randint(VOCAB, (batch * new,)), normal(batch * new, HIDDEN, std=0.0)
    turn = torch.arange(context)[-new:, None, None] * 5e5 ** (torch.arange(HEAD) // 2 / -64)
    cos, sin = turn.cos().bfloat16(), (turn.sin() * (torch.arange(HEAD) % 2 * 2 - 1)).bfloat16()

    def step(backend: SDPBackend) -> tuple[Tensor, list[Tensor]]:
        x, delta, all_ends = embedding[tokens], zero, []
        for layer, cache in zip(layers, caches, strict=True):
            x, h = add_norm(x, delta, layer.norms[0])
            slot = cache[:, :, :, -new:].transpose(2, 3)
            q = rotate_and_store(F.linear(h, layer.qkv), cos, sin, slot)
            x, h = add_norm(x, F.linear(attend(q, cache, backend), layer.out), layer.norms[1])
            up = F.linear(h, layer.up)
            delta = F.linear(swiglu(up, layer.down.shape[1], False)[0], layer.down)
            if layer.experts:
                rows, ends, place, weights = dispatch(h, up, fp8)
                rows = swiglu(grouped(rows, layer.experts[0], ends), WIDTH, fp8)
                delta = combine(delta, grouped(rows, layer.experts[1], ends), place, weights)
                all_ends.append(ends)
        last = add_norm(x, delta, layers[0].norms[0])[1][new - 1 :: new]
        return F.linear(last, embedding).max(-1).values, all_ends  # max() finds the ids too.

    backends = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)
    ms, name = min((graph_ms(partial(step, backend)), backend.name) for backend in backends)
    best, all_ends = step(backends[0])
    loads = torch.stack(all_ends).diff(prepend=torch.zeros(len(all_ends), 1))
    touched = (loads > 0).sum(1).float().mean().item()
    uniform = EXPERTS * (1 - (1 - TOP_K / EXPERTS) ** len(tokens))
    if not math.isfinite(best.float().sum().item()) or touched < 0.9 * uniform:
        raise RuntimeError(f"case {case}: logits are not finite, or only {touched} experts ran")
    return Timing(
        experts=experts,
        case=case,
        ms=ms,
        tokens_per_second=len(tokens) / ms * 1e3,
        floor_ms=floor_ms(layers, case, touched, experts),
        int4_floor_ms=floor_ms(layers, case, touched, "int4"),
        experts_used=touched,
        experts_used_if_uniform=uniform,
        busiest_expert_rows=loads.amax(1).mean().item(),
        attention=name,
    )


def use_gpu(parser: argparse.ArgumentParser) -> None:
    """Puts new tensors on the GPU, seeded. Without one, exits with the usage of `parser`."""
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; this needs a Hopper card and a CUDA build of torch")
    torch.set_default_device("cuda")
    torch.manual_seed(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--experts", nargs="+", choices=["bf16", "fp8"], default=["bf16", "fp8"])
    parser.add_argument("--layers", type=int, choices=range(2, 29), default=28, metavar="2..28")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    args = parser.parse_args()
    use_gpu(parser)
    torch._dynamo.config.recompile_limit = 64
    setup = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    if not args.json:
        print(setup["device"], "torch", setup["torch"])
    for experts in args.experts:
        layers = [make_layer(i == 0, experts == "fp8") for i in range(args.layers)]
        for case in args.cases:
            timing = run_case(layers, normal(VOCAB, HIDDEN), case, experts)
            print(json.dumps(setup | asdict(timing)) if args.json else timing, flush=True)
            torch.cuda.empty_cache()
        del layers


if __name__ == "__main__":
    main()
