"""Routing replay in `transformers`. PyTorch is imported only once it is used."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from waybill.routers import family_of, find_routers, places_of
from waybill.trace import RoutingShape, Trace, TraceError, as_array, checked

if TYPE_CHECKING:
    from torch import Tensor, nn

_FREE = -1  # In place of an expert: the router chooses.


def routing_shape(model: nn.Module) -> RoutingShape:
    """That of a `transformers` model, which may be wrapped, or on the `meta` device."""
    routers = find_routers(model)
    if not routers:
        raise TraceError(
            f"{type(model).__name__} has no router that waybill can replay; use a model of "
            "transformers 5 of the type ernie4_5_moe, ernie4_5_vl_moe, glm4_moe, granitemoe or "
            "qwen3_moe"
        )
    places = [re.split(r"\.(?=\d+\.)", name, maxsplit=1) for name in routers]
    layers = sorted({int(rest.partition(".")[0]) for _, rest in places})
    router = next(iter(routers.values()))
    return RoutingShape(
        num_layers=len(list(model.get_submodule(places[0][0]).children())),
        moe_layers=tuple(layers),
        num_experts=router.num_experts * len(routers) // len(layers),
        top_k=router.top_k,
    )


@contextmanager
def replay(
    model: nn.Module,
    trace: Any,
    attention_mask: Any = None,
    *,
    force: bool = True,
    moe_mm_token_type_ids: Any = None,
) -> Iterator[Replay]:
    """Makes each forward pass in the block take its experts from `trace`.

    Only the choice is replayed. The weights come from the model's own logits, so gradients reach
    the routers. The backward pass may follow the block, also under gradient checkpointing.

    `trace` is one trace, or one for each sequence of the batch. A padded batch needs its
    `attention_mask`. A sequence may include its last token or not. That token, padding, and rows
    of -1 go where the router sends them. With `force` off all do, and the block only observes.

    With images, ERNIE VL needs the `moe_mm_token_type_ids` that the model is given.
    """
    state = Replay(routing_shape(model), trace, attention_mask, force)
    forwards = {
        router: _Forward(router, _own_forward(router), state, layer, group)
        for router, (layer, group) in places_of(model).items()
    }
    if any(forward.group for forward in forwards.values()):
        state._set_groups(moe_mm_token_type_ids, next(iter(forwards)).num_experts)
    with ExitStack() as stack:
        stack.enter_context(_installed(forwards.values()))
        for module in model.modules():
            if checkpoint := getattr(module, "_gradient_checkpointing_func", None):
                inside = [forwards[child] for child in module.modules() if child in forwards]
                replaying = partial(_checkpoint, checkpoint, inside)
                stack.enter_context(_patched(module, "_gradient_checkpointing_func", replaying))
        yield state


class Replay:
    """A batch's routes, laid out as its tokens are. `replay` makes one."""

    def __init__(self, shape: RoutingShape, trace: Any, attention_mask: Any, force: bool) -> None:
        import torch

        single = np.ndim(trace[0]) == 2 if len(trace) else True
        traces = [_with_free_rows(as_array(one), shape) for one in ([trace] if single else trace)]
        self._columns = _columns([len(one) for one in traces], attention_mask)
        # Without a mask, only the pass tells whether the last token is there.
        self._width = len(traces[0]) + 1 if attention_mask is None else len(attention_mask[0])
        self._widths = [self._width - 1, self._width] if attention_mask is None else [self._width]
        table = np.full((len(traces), self._width, *traces[0].shape[1:]), _FREE, np.int32)
        for sequence, columns in enumerate(self._columns if force else ()):
            table[sequence, columns] = traces[sequence]
        self._table = torch.from_numpy(table)
        self._own: list[Tensor | None] = [None] * len(shape.moe_layers)
        self._groups: Tensor | None = None  # Of each token, if some go to image experts.

    def own_routes(self) -> list[Trace]:
        """For each sequence, what the routers would have chosen in the last pass.

        Each choice is made given the experts that the earlier layers did take.
        """
        layers = [as_array(layer) for layer in self._own if layer is not None]
        if len(layers) < len(self._own):
            raise TraceError("there are no routes yet; run the model inside the block first")
        batch = np.stack(layers, axis=2).astype(np.int32)
        return [batch[sequence, columns] for sequence, columns in enumerate(self._columns)]

    def _set_groups(self, types: Any, group_experts: int) -> None:
        import torch

        none = np.zeros(self._table.shape[:2], bool)
        groups = torch.from_numpy(none if types is None else as_array(types) != 0)
        if groups.shape not in [(len(self._table), width) for width in self._widths]:
            raise TraceError(
                f"moe_mm_token_type_ids has the shape {tuple(groups.shape)}, but the trace is for "
                f"{len(self._table)} sequence(s) of {' or '.join(map(str, self._widths))} tokens"
            )
        table = self._table[:, : groups.shape[1]].flatten(2)
        wrong = ((table != _FREE) & (table // group_experts != groups[..., None])).any(-1)
        if wrong.any():
            sequence, token = wrong.nonzero()[0].tolist()
            raise TraceError(
                f"token {token} of sequence {sequence} went to the other group of experts; pass "
                "moe_mm_token_type_ids, with 1 on the placeholders and on the markers around them"
            )
        self._groups = groups.flatten() if groups.any() else None

    def _choose_in_group(self, layer: int, group: int, first_expert: int, own: Tensor) -> Tensor:
        """`own` has only the rows of that group, whose router counts experts from 0."""
        if self._groups is None:
            if group:
                raise TraceError("the model was given moe_mm_token_type_ids; pass replay the same")
            return self._choose(layer, own)
        rows = (self._groups == group).to(own.device)
        if len(own) != rows.sum():
            raise TraceError("the model was given other moe_mm_token_type_ids than replay")
        earlier = self._own[layer] if group else None  # The text router has just run.
        batch = own.new_zeros(len(rows), own.shape[1]) if earlier is None else earlier.flatten(0, 1)
        return (
            self._choose(layer, batch.index_put((rows,), own + first_expert))[rows] - first_expert
        )

    def _choose(self, layer: int, own: Tensor) -> Tensor:
        sequences = len(self._table)
        if len(own) not in [sequences * width for width in self._widths]:
            raise TraceError(
                f"the model was given {len(own)} tokens, but the trace is for {sequences} "
                f"sequence(s) of {' or '.join(map(str, self._widths))}; pass a trace for each "
                "whole sequence, and the attention_mask of a padded batch"
            )
        self._own[layer] = own.view(sequences, -1, own.shape[-1])
        self._table = self._table.to(own.device)
        forced = self._table[:, : len(own) // sequences, layer].flatten(0, 1).to(own.dtype)
        return own.where(forced == _FREE, forced)


def _with_free_rows(trace: Any, shape: RoutingShape) -> Trace:
    """Checks all rows but those of -1."""
    if trace.ndim != 3 or trace.shape[2] != shape.top_k:
        return checked(trace, shape)
    free = (trace == _FREE).all(axis=(1, 2), keepdims=True)
    return np.where(free, _FREE, checked(np.where(free, np.arange(shape.top_k), trace), shape))


def _columns(rows: list[int], attention_mask: Any) -> list[Any]:
    """For each sequence, where in the batch the tokens of its rows are."""
    if attention_mask is None:
        if len(set(rows)) > 1:
            raise TraceError("the traces differ in length; pass the batch's attention_mask too")
        return [np.arange(count) for count in rows]
    mask = as_array(attention_mask)
    if mask.ndim != 2 or len(mask) != len(rows):
        raise TraceError(f"attention_mask has the shape {mask.shape}, for {len(rows)} trace(s)")
    tokens = [np.flatnonzero(sequence) for sequence in mask]
    for sequence, (count, columns) in enumerate(zip(rows, tokens, strict=True)):
        if len(columns) not in (count, count + 1):
            raise TraceError(
                f"sequence {sequence} has {len(columns)} tokens, but its trace has {count} rows; "
                "a trace covers the prompt and the output, but for the last token"
            )
    return [columns[:count] for count, columns in zip(rows, tokens, strict=True)]


@dataclass(frozen=True)
class _Forward:
    """Stands in for a router's `forward`."""

    router: Any
    own: Callable[..., tuple[Tensor, ...]]
    state: Replay
    layer: int
    group: int

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        family = family_of(self.router)
        assert family is not None
        logits, own_weights, own_experts = self.own(*args, **kwargs)[:: family.order]
        first_expert = self.group * self.router.num_experts
        experts = self.state._choose_in_group(self.layer, self.group, first_expert, own_experts)
        weights = family.weigh(self.router, logits.float(), experts).to(own_weights.dtype)
        return (logits, weights, experts)[:: family.order]


def _own_forward(router: Any) -> Any:
    return router.forward.own if isinstance(router.forward, _Forward) else router.forward


def _checkpoint(
    checkpoint: Any, forwards: list[_Forward], function: Any, *args: Any, **kwargs: Any
) -> Any:
    """Ties the routes to a layer's pass, which the backward pass repeats at some later time."""

    def replaying(*args: Any, **kwargs: Any) -> Any:
        with _installed(forwards):
            return function(*args, **kwargs)

    return checkpoint(replaying, *args, **kwargs)


@contextmanager
def _installed(forwards: Iterable[_Forward]) -> Iterator[None]:
    with ExitStack() as stack:
        for forward in forwards:
            stack.enter_context(_patched(forward.router, "forward", forward))
        yield


@contextmanager
def _patched(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = vars(module).get(name)
    setattr(module, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(module, name)
        else:
            setattr(module, name, before)
