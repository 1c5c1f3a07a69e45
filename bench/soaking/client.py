"""One of a soak's clients: it rolls out, hangs up, aborts, dawdles and sends nonsense."""

import json
import random
import time
from collections import deque
from contextlib import closing, suppress

import numpy as np
from dialects import Choice, StreamError, read_choices
from serving import BenchError
from watching import Connection

from soaking.cases import Case, make_bad_body, make_case
from soaking.ledger import Ledger, trace_of
from soaking.troubles import FlakyStore

# isort: split
import waybill  # `serving` has put it on the path.

_HABITS = {"plain": 12, "slow reader": 1, "abort by id": 2, "hang-up": 2, "bad request": 3}
_LITTER = 8  # A client's failed requests, whose traces may still be on their way to the store.


class Client:
    def __init__(
        self, url: str, number: int, cases: int, store: FlakyStore, ledger: Ledger
    ) -> None:
        self._url = url
        self._connection = Connection(url)
        self._number = number
        self._cases = cases
        self._store = store
        self._traces = waybill.LocalStore(store.folder)
        self._ledger = ledger
        self._rng = random.Random(number)
        self._sent = 0
        self._litter: deque[list[str]] = deque()

    def act(self) -> None:
        (habit,) = self._rng.choices(list(_HABITS), list(_HABITS.values()))
        number = self._rng.randrange(self._cases)
        case = make_case(number)
        self._ledger.count(f"requests: {habit}")
        if habit == "bad request":
            reply = self._connection.post(case.route, make_bad_body(case, self._rng), status=400)
            if not json.loads(reply)["error"]["message"]:
                raise BenchError("a refusal gives no cause")
            return

        self._sent += 1
        name = f"{self._number}-{self._sent}"
        keys = [name] + [f"{name}@{index}" for index in range(1, case.settings["n"])]
        choices = self._roll_out(case, name, habit)
        if choices is None:
            self._sweep(keys)
            return
        for index, (key, choice) in enumerate(zip(keys, choices, strict=True)):
            self._take_trace(key, choice)
            self._ledger.add(number, index, choice)

    def close(self) -> None:
        self._connection.close()

    def _roll_out(self, case: Case, name: str, habit: str) -> list[Choice] | None:
        store_before = self._store.changes
        self._connection.send_post(case.route, case.body(name, stream=self._rng.random() < 0.5))
        if habit != "plain":
            time.sleep(10 ** self._rng.uniform(-3.5, 0))
        if habit == "hang-up":
            self._connection.close()
            return None
        if habit == "abort by id":
            with closing(Connection(self._url)) as other:
                other.post("/abort_request", {"rid": name})

        status, reply = self._connection.receive()
        try:
            if status == 200:
                return read_choices(case.route, reply)
            failure = reply.decode()
        except StreamError as error:
            failure = str(error)
        if "trace was not stored" not in failure or not self._store.was_out_since(store_before):
            raise BenchError(f"{case} failed: {failure}")
        self._ledger.count("requests failed by an outage")
        return None

    def _take_trace(self, key: str, choice: Choice) -> None:
        if choice.finish is None or (choice.tokens and not choice.trace):
            raise BenchError(f"{key} has no end or no trace: {choice}")
        if choice.trace:
            if not np.array_equal(self._traces.read(key), trace_of(choice)):
                raise BenchError(f"the stored trace of {key} is not that of its reply")
            self._traces.delete(key)

    def _sweep(self, keys: list[str]) -> None:
        self._litter.append(keys)
        for key in self._litter.popleft() if len(self._litter) > _LITTER else []:
            with suppress(waybill.TraceError):
                self._traces.delete(key)
