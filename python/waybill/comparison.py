"""Where a trainer's pass parts from the rollout. The experts of a cell count as a set."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waybill.trace import TraceError, as_array


@dataclass(frozen=True)
class Mismatch:
    """The first pass that differs: the one that took the token at `position` and scored the next.

    `moe_layer` counts as a trace does. If the routes agree there, it is None and the experts are
    empty. `logprobs` are the server's and the trainer's for the next token, if it has any.
    """

    position: int
    moe_layer: int | None
    server_experts: tuple[int, ...]
    trainer_experts: tuple[int, ...]
    logprobs: tuple[float, float] | None

    def __str__(self) -> str:
        text = f"token {self.position} takes the same experts"
        if self.moe_layer is not None:
            text = (
                f"token {self.position}, MoE layer {self.moe_layer}: the server took experts "
                f"{list(self.server_experts)} and the trainer {list(self.trainer_experts)}"
            )
        if self.logprobs is not None:
            server, trainer = self.logprobs
            text += f"; the next token has the log-probabilities {server:.4f} and {trainer:.4f}"
        return text


def overlap(expected: Any, actual: Any) -> NDArray[np.float64]:
    """For each MoE layer, the mean over rows of the share of experts that both traces have."""
    common = common_experts(expected, actual)
    return np.asarray(common.mean(axis=(0, 2)) if len(common) else np.ones(common.shape[1]))


def find_mismatch(
    server_routes: Any,
    trainer_routes: Any,
    server_logprobs: Any = (),
    trainer_logprobs: Any = (),
    *,
    tolerance: float = 0.1,
) -> Mismatch | None:
    """The first token, and its first layer, with other experts or a score beyond `tolerance`.

    The log-probabilities are those of the rollout's last tokens, such as its output. A mismatch
    with no layer points away from routing: to the weights, the temperature or the tokens.
    """
    server, trainer = as_array(server_routes), as_array(trainer_routes)
    rerouted = ~common_experts(server, trainer).all(-1)
    served, trained = as_array(server_logprobs), as_array(trainer_logprobs)
    if served.ndim != 1 or served.shape != trained.shape or len(served) > len(server):
        raise TraceError(
            f"the log-probabilities have the shapes {served.shape} and {trained.shape}; both must "
            f"list the same last tokens, {len(server)} at most"
        )
    first_scored = len(server) - len(served)
    parted = rerouted.any(-1)
    parted[first_scored:] |= ~np.isclose(served, trained, rtol=0, atol=tolerance)
    if not parted.any():
        return None
    row = int(parted.argmax())
    scored = row - first_scored
    logprobs = (float(served[scored]), float(trained[scored])) if scored >= 0 else None
    if not rerouted[row].any():
        return Mismatch(row, None, (), (), logprobs)
    layer = int(rerouted[row].argmax())
    ours, theirs = (tuple(sorted(routes[row, layer].tolist())) for routes in (server, trainer))
    return Mismatch(row, layer, ours, theirs, logprobs)


def common_experts(expected: Any, actual: Any) -> NDArray[np.bool_]:
    """Marks each id of `expected` that the same cell of `actual` has too."""
    expected, actual = as_array(expected), as_array(actual)
    if expected.ndim != 3 or expected.shape != actual.shape:
        raise TraceError(
            f"the traces have the shapes {expected.shape} and {actual.shape}; both must be "
            "[rows, MoE layers, top-k], with no row for the last token"
        )
    return np.asarray((expected[..., None] == actual[..., None, :]).any(-1))
