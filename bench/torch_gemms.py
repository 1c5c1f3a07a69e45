"""Times PyTorch's grouped GEMMs and cuBLAS on the shapes of gemm_bench, and by its method.

Experts are chosen at random. FP8 has one scale for each row of either operand in the grouped GEMM,
and one for each whole operand in cuBLAS, which is its fastest form. Needs a Hopper card.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch_step import grouped, normal, quantize, use_gpu


@dataclass(frozen=True)
class Shape:
    name: str
    outputs: int
    inputs: int
    experts: int = 1
    top_k: int = 1


SHAPES = [
    Shape("ernie-up", 3072, 2560, 64, 6),
    Shape("ernie-down", 2560, 1536, 64, 6),
    Shape("glm-up", 2816, 4096, 128, 8),
    Shape("glm-down", 4096, 1408, 128, 8),
    Shape("qkv", 3584, 2560),
    Shape("o", 2560, 2560),
    Shape("shared-up", 6144, 2560),
    Shape("shared-down", 2560, 3072),
]
Product = Callable[[], Tensor]


def microseconds(products: list[Product]) -> float:
    """The time of one, in a graph of them all."""
    products[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for product in products:
            product()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    times = []
    for _ in range(5):
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        times.append(float(marks[0].elapsed_time(marks[1])))
        time.sleep(6 * times[-1] / 1e3)
    return 1e3 * statistics.mean(times) / len(products)


def time_experts(shape: Shape, fp8: bool) -> Iterator[tuple[int, float]]:
    values, scales = quantize(normal(shape.experts, shape.outputs, shape.inputs), fp8)
    copies = [(values.clone(), scales) for _ in range(8)]
    for tokens in (1, 8, 32, 128, 256, 2048, 8192):
        chosen = torch.rand(tokens, shape.experts).topk(shape.top_k).indices
        ends = chosen.flatten().bincount(minlength=shape.experts).cumsum(0).int()
        rows = quantize(normal(tokens * shape.top_k, shape.inputs), fp8)
        yield tokens, microseconds([partial(grouped, rows, each, ends) for each in copies])


def time_dense(shape: Shape, fp8: bool) -> Iterator[tuple[int, float]]:
    one = torch.ones(())
    scaled = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    multiply: Callable[[Tensor, Tensor], Tensor] = scaled if fp8 else torch.mm
    copies = [quantize(normal(shape.outputs, shape.inputs), fp8)[0].mT for _ in range(32)]
    for tokens in (1, 32, 256, 8192):
        rows = quantize(normal(tokens, shape.inputs), fp8)[0]
        yield tokens, microseconds([partial(multiply, rows, each) for each in copies])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    args = parser.parse_args()
    use_gpu(parser)
    for shape in SHAPES:
        for scheme in ("bf16", "fp8"):
            timer = time_experts if shape.experts > 1 else time_dense
            for tokens, us in timer(shape, scheme == "fp8"):
                row = {"shape": shape.name, "scheme": scheme, "tokens": tokens, "us": us}
                text = f"{shape.name:12}{scheme:5}{tokens:5} tokens {us:8.1f} µs"
                print(json.dumps(row) if args.json else text, flush=True)


if __name__ == "__main__":
    main()
