"""What it means for rollouts to agree with transformers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from e2e.emulation import QUANTIZATIONS, Scheme, emulating
from e2e.rollouts import Rollout
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from waybill import replay
from waybill.routers import family_of, find_routers, places_of

ERROR_BOUND = 1.5  # Times the error of transformers' own bf16 run.
NEAR_TIE = 4  # Times the RMS error of the router's logits in that run.


@dataclass(frozen=True)
class Scores:
    """What a model makes of some rollouts, whose rows follow one another."""

    logprobs: Tensor  # Of each row's `top_ids`.
    router_logits: list[Tensor]  # [rows, experts] for each router, of the rows that reach it.


@torch.no_grad()
def score(model: PreTrainedModel, rollouts: list[Rollout]) -> Scores:
    """Runs `model` on the rollouts' tokens with their routes forced."""
    logprobs = []
    seen = {router: [] for router in find_routers(model).values()}
    for rollout in rollouts:
        inputs = {"input_ids": rollout.tokens[None, :-1], **rollout.inputs}
        inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
        with _forced(model, rollout, seen):
            logits = model(**inputs, use_cache=False).logits[0]
        logprobs.append(logits.float().log_softmax(-1).gather(-1, rollout.top_ids.to(model.device)))
    return Scores(torch.cat(logprobs).cpu(), [torch.cat(s or [Tensor()]) for s in seen.values()])


@contextmanager
def in_float32(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Widens a bf16 model in place, for a while. Unlike `to`, it leaves float32 tensors so."""
    narrow = [parameter for parameter in model.parameters() if parameter.dtype == torch.bfloat16]
    try:
        for parameter in narrow:
            parameter.data = parameter.data.float()
        yield model
    finally:
        for parameter in narrow:
            parameter.data = parameter.data.bfloat16()
        torch.cuda.empty_cache()  # The next server needs the room.


def rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def served_logprobs(rollouts: list[Rollout]) -> Tensor:
    return torch.cat([rollout.top_logprobs for rollout in rollouts])


def phases(rollouts: list[Rollout]) -> dict[str, Tensor]:
    """Masks of the rows that were prefilled and of those that were decoded."""
    prefilled = torch.cat([torch.arange(len(r.routes)) < r.prompt_length for r in rollouts])
    return {"prefill": prefilled, "decode": ~prefilled}


def assert_agrees(model: PreTrainedModel, rollouts: list[Rollout]) -> None:
    """Checks log-probabilities and routes against the float32 run of the bf16 `model`."""
    rounded = score(model, rollouts)
    with in_float32(model):
        exact = score(model, rollouts)
        routes = torch.cat([rollout.routes for rollout in rollouts]).to(model.device)
        changed, unexplained = _judge_routes(model, routes, exact, rounded)
    print(
        f"routes: {changed} of {routes.shape[:2].numel()} differ, {unexplained} not by a near-tie"
    )
    ratios = {}
    for phase, rows in phases(rollouts).items():
        ours = rms((served_logprobs(rollouts) - exact.logprobs)[rows])
        theirs = rms((rounded.logprobs - exact.logprobs)[rows])
        ratios[phase] = ours / theirs
        print(f"{phase}: RMS error {ours:.5f}, bf16's {theirs:.5f}, ratio {ratios[phase]:.2f}")
    assert all(ratio <= ERROR_BOUND for ratio in ratios.values()), ratios
    assert unexplained == 0, "routes differ by more than a near-tie"


def closeness_to_emulation(
    model: PreTrainedModel, rollouts: list[Rollout], quantization: str, backend: str
) -> float:
    """How many times closer the rollouts are to the emulation than that is to bf16.

    Here bf16 is emulated too. transformers' own run rounds more, which would flatter the result.
    """
    with in_float32(model):
        with emulating(model, Scheme(), Scheme(), backend):
            unquantized = score(model, rollouts).logprobs
        with emulating(model, *QUANTIZATIONS[quantization], backend):
            emulated = score(model, rollouts).logprobs
    ours, theirs = rms(served_logprobs(rollouts) - emulated), rms(emulated - unquantized)
    print(
        f"{quantization}: emulation to ours {ours:.5f}, to bf16 {theirs:.5f}: {theirs / ours:.2f}"
    )
    return theirs / ours


@contextmanager
def _forced(model: PreTrainedModel, rollout: Rollout, seen: dict) -> Iterator[None]:
    """Each router, if there are any, adds its logits to its list in `seen` as it runs."""

    def note(router, inputs, outputs):
        seen[router].append(outputs[:: family_of(router).order][0].float())

    with ExitStack() as stack:
        if seen:
            types = rollout.inputs.get("moe_mm_token_type_ids")
            stack.enter_context(replay(model, rollout.routes, moe_mm_token_type_ids=types))
        for router in seen:
            stack.enter_context(router.register_forward_hook(note))
        yield


def _judge_routes(
    model: PreTrainedModel, routes: Tensor, exact: Scores, rounded: Scores
) -> tuple[int, int]:
    """Counts the decisions that the model would make otherwise, and those that are no near-tie.

    Each is judged given the served routes before it. It is a near-tie if the model comes round
    once the logits are moved in its favour by no more than bf16 rounding can move them.
    """
    changed = unexplained = 0
    for index, (router, (layer, group)) in enumerate(places_of(model).items()):
        served = routes[:, layer].long().sort().values
        served = served[served[:, 0] // router.num_experts == group] % router.num_experts
        if len(served) == 0:
            continue
        logits = exact.router_logits[index]
        noise = (rounded.router_logits[index] - logits).square().mean(-1, keepdim=True)
        margin = NEAR_TIE * noise.clamp(min=noise.mean()).sqrt()
        favour = torch.full_like(logits, -1.0).scatter(-1, served, 1.0)
        differs = (_choose(router, logits) != served).any(-1)
        still_differs = (_choose(router, logits + margin * favour) != served).any(-1)
        changed += int(differs.sum())
        unexplained += int((differs & still_differs).sum())
    return changed, unexplained


@torch.no_grad()
def _choose(router: torch.nn.Module, logits: Tensor) -> Tensor:
    """The router's own choice, sorted. An identity in place of its weights feeds it `logits`."""
    experts, hidden = router.weight.shape
    identity = {"weight": torch.eye(experts, hidden, device=logits.device)}
    outputs = torch.func.functional_call(router, identity, (pad(logits, (0, hidden - experts)),))
    return outputs[:: family_of(router).order][2].sort().values
