"""What the rollouts of a soak were, and whether each equals its lone replay."""

import hashlib
import threading
from collections import Counter, defaultdict
from typing import NamedTuple

from dialects import Choice, read_choices
from serving import BenchError
from watching import Connection

from soaking.cases import make_case

# isort: split
import waybill  # `serving` has put it on the path.

_ROUTING = waybill.RoutingShape(num_layers=4, moe_layers=(1, 2, 3), num_experts=8, top_k=3)


class _Sighting(NamedTuple):
    choice: int
    version: str
    tokens: int
    aborted: bool
    digest: bytes


def trace_of(choice: Choice) -> waybill.Trace:
    return waybill.trace_from_reply({"meta_info": {"routed_experts": choice.trace}}, _ROUTING)


def _digest(choice: Choice, tokens: int, aborted: bool) -> bytes:
    """Of the choice, or of what an abort after so many tokens leaves of it."""
    trace = trace_of(choice)
    rows = len(trace) - (len(choice.tokens) - tokens)
    parts = [choice.tokens[:tokens], choice.logprobs[:tokens], choice.tops[:tokens]]
    ending = None if aborted else (len(choice.tokens), choice.text, choice.finish)
    return hashlib.sha256(repr((parts, ending)).encode() + trace[:rows].tobytes()).digest()


class Ledger:
    """Thread-safe until the replays."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.weights = {"0": "A"}  # By version.
        self._sightings: defaultdict[int, Counter[_Sighting]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def count(self, event: str, times: int = 1) -> None:
        with self._lock:
            self.counts[event] += times

    def add(self, case: int, index: int, choice: Choice) -> None:
        self.count("tokens", len(choice.tokens))
        if len(choice.versions) != 1:
            self.count("rollouts across updates" if choice.versions else "rollouts with no token")
            return
        tokens, aborted = len(choice.tokens), choice.finish == "abort"
        digest = _digest(choice, tokens, aborted)
        with self._lock:
            self._sightings[case][
                _Sighting(index, choice.versions[0], tokens, aborted, digest)
            ] += 1

    def replay(self, weights: str, lone: Connection) -> None:
        """Checks the rollouts of those weights against a server that was started on them."""
        for number, seen in sorted(self._sightings.items()):
            sightings = [each for each in seen if self.weights[each.version] == weights]
            if not sightings:
                continue
            case = make_case(number)
            choices = read_choices(case.route, lone.post(case.route, case.body()))
            for each in sightings:
                if each.digest != _digest(choices[each.choice], each.tokens, each.aborted):
                    raise BenchError(f"{each} differs from its lone replay: {case}")
                kind = "aborted" if each.aborted else "whole"
                self.count(f"{kind} rollouts equal to their replay", seen[each])
