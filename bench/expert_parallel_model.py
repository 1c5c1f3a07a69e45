"""Prints the modelled memory and decode step of docs/expert-parallel.md. It measures nothing."""

import argparse
import math
from dataclasses import dataclass

GPU_BYTES = 80e9
READ_RATE = 3.2e12  # Bytes a second, on an H100 SXM.
FP8_RATE = 1.31e15  # Its sustained operations a second.
GPUS_PER_NODE = 8
DISPATCH_TOKENS = 1024
STEP_TOKENS = 8192
HEAD_DIM = 128
# Bytes for each weight under w4afp8, with an fp32 scale for each 128.
EXPERT_BYTES = 0.5 + 4 / 128
DENSE_BYTES = 1 + 4 / 128


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int = 8
    dense_layers: int = 3
    ffn_width: int
    moe_layers: int
    experts: int
    top_k: int = 8
    expert_width: int
    shared_experts: int = 0

    @property
    def layers(self) -> int:
        return self.dense_layers + self.moe_layers

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.expert_width

    @property
    def dense_weights(self) -> int:
        attention = 2 * self.hidden * HEAD_DIM * (self.heads + self.kv_heads)
        return (
            self.layers * attention
            + self.dense_layers * 3 * self.hidden * self.ffn_width
            + self.moe_layers * self.shared_experts * self.expert_weights
        )

    @property
    def head_bytes(self) -> int:
        """The embedding has as many."""
        return 2 * self.vocabulary * self.hidden

    @property
    def router_bytes(self) -> int:
        return 4 * self.moe_layers * self.experts * self.hidden

    @property
    def cache_bytes(self) -> int:
        """For each token."""
        return self.layers * 2 * self.kv_heads * HEAD_DIM * 2

    @property
    def trip_bytes(self) -> int:
        """A record with one scale, and its reply."""
        return 16 * math.ceil((self.hidden + 4 + 6 * self.top_k + 2) / 16) + 2 * self.hidden

    def held_experts(self, gpus: int) -> int:
        """By the GPU that holds most."""
        return math.ceil(self.experts / gpus)


MODELS = [
    Model(
        name="ERNIE-4.5-300B",
        vocabulary=103424,
        hidden=8192,
        heads=64,
        ffn_width=28672,
        moe_layers=51,
        experts=64,
        expert_width=3584,
    ),
    Model(
        name="GLM-4.5",
        vocabulary=151552,
        hidden=5120,
        heads=96,
        ffn_width=12288,
        moe_layers=89,
        experts=160,
        expert_width=1536,
        shared_experts=1,
    ),
]


def weight_bytes(model: Model, gpus: int) -> float:
    experts = model.moe_layers * model.held_experts(gpus) * model.expert_weights * EXPERT_BYTES
    return experts + model.dense_weights * DENSE_BYTES + 2 * model.head_bytes + model.router_bytes


def exchange_bytes(model: Model, gpus: int) -> float:
    """Both stages' slabs, going and coming; the experts' rows at their most; and a step's sums."""
    slots = (gpus // GPUS_PER_NODE + gpus) * DISPATCH_TOKENS
    expert_rows = gpus * DISPATCH_TOKENS * min(model.top_k, model.held_experts(gpus))
    fp8_row, bf16_row = DENSE_BYTES * model.hidden, 2 * model.hidden
    return (
        2 * slots * model.trip_bytes + expert_rows * (fp8_row + bf16_row) + STEP_TOKENS * bf16_row
    )


def compute_seconds(model: Model, gpus: int, batch: int, context: int) -> float:
    """Each product takes the longer of reading its weights and multiplying by them."""

    def product(weights: float, weight_size: float, rows: float) -> float:
        return weights * max(weight_size / READ_RATE, 2 * rows / FP8_RATE)

    chance = model.top_k / model.experts
    touched = 1 - (1 - chance) ** (gpus * batch)
    experts = model.moe_layers * model.held_experts(gpus) * model.expert_weights
    reads = model.head_bytes + model.router_bytes + batch * context * model.cache_bytes
    return (
        product(experts, touched * EXPERT_BYTES, gpus * batch * chance)
        + product(model.dense_weights, DENSE_BYTES, batch)
        + reads / READ_RATE
    )


def wire_seconds(model: Model, gpus: int, stages: int, flags: argparse.Namespace) -> float:
    """Slabs travel whole, and nothing overlaps them."""
    nodes = gpus // GPUS_PER_NODE
    slab: float = flags.batch * model.trip_bytes
    over_network: float = slab / (flags.network_gb_s * 1e9)
    in_node: float = (GPUS_PER_NODE - 1) * slab / (flags.nvlink_gb_s * 1e9)
    there_and_back: float = 2 * flags.hop_us * 1e-6
    if stages == 1 or nodes == 1:
        layer = there_and_back + max((gpus - GPUS_PER_NODE) * over_network, in_node)
    else:
        layer = 2 * there_and_back + (nodes - 1) * over_network + nodes * in_node
    return model.moe_layers * layer


def table_row(model: Model, gpus: int, flags: argparse.Namespace) -> str:
    weights, exchange = weight_bytes(model, gpus), exchange_bytes(model, gpus)
    cached = (0.9 * GPU_BYTES - weights - exchange) / model.cache_bytes
    compute = compute_seconds(model, gpus, flags.batch, flags.context)
    one, two = (compute + wire_seconds(model, gpus, stages, flags) for stages in (1, 2))
    return (
        f"| {model.name} | {gpus} | {weights / 1e9:.1f} | {exchange / 1e9:.1f} "
        f"| {cached / 1e3:.0f} | {compute * 1e3:.1f} | {one * 1e3:.1f} | {two * 1e3:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=32, help="sequences on each GPU")
    parser.add_argument("--context", type=int, default=2048, help="tokens in each sequence")
    parser.add_argument("--network-gb-s", type=float, default=50, help="each GPU's, each way")
    parser.add_argument("--nvlink-gb-s", type=float, default=300, help="each GPU's, each way")
    parser.add_argument("--hop-us", type=float, default=20, help="a hop's time without bytes")
    flags = parser.parse_args()
    print(
        "| Model | GPUs | Weights, GB | Exchange, GB | Cache, k tokens | Compute, ms "
        "| Step in one stage, ms | In two, ms |"
    )
    print("| --- |" + " ---: |" * 7)
    for model in MODELS:
        for gpus in (8, 16, 32, 64):
            print(table_row(model, gpus, flags))


if __name__ == "__main__":
    main()
