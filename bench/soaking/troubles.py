"""What happens to a server under load: a trainer's calls, and outages of its store."""

import json
import random
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from serving import BenchError
from watching import Connection, wait_until

from soaking.ledger import Ledger

_FILE = "model.safetensors"


def write_checkpoints(model: Path, folder: Path) -> dict[str, Path]:
    """A is the model; B has other low bits in every weight; "broken" is B with a NaN at its end."""
    data = (model / _FILE).read_bytes()
    header = data[: 8 + int.from_bytes(data[:8], "little")]
    words = np.frombuffer(data[len(header) :], np.uint16)
    other = words ^ np.random.default_rng(0).integers(0, 16, len(words), np.uint16)
    folders = {"A": model}
    for name, values in ("B", other.tobytes()), ("broken", other[:-2].tobytes() + b"\xff" * 4):
        folders[name] = Path(shutil.copytree(model, folder / name))
        (folders[name] / _FILE).write_bytes(header + values)
    return folders


def is_at_rest(control: Connection, *gauges: str) -> bool:
    """Whether no page is held, and those gauges are 0 too."""
    metrics = control.metrics()
    return not any(metrics[name] for name in ("vllm:kv_cache_usage_perc", *gauges))


class Trainer:
    """Each act leaves the server running, with all its memory and no update open."""

    def __init__(self, url: str, folders: dict[str, Path], ledger: Ledger) -> None:
        self._control = Connection(url)
        self._folders = folders
        self._ledger = ledger
        self._rng = random.Random(0)
        self._weights = "A"
        self._turns: list[Callable[[], None]] = []

    def act(self) -> None:
        if not self._turns:
            self._turns = [self.update_as_slime, self.update_as_prime_rl, self.update_unpaused]
            self._turns += [self.update_while_released, self.fail_to_update, self.abort_all]
            self._rng.shuffle(self._turns)
        action = self._turns.pop()
        action()
        self._control.get("/health")
        self._ledger.count(action.__name__.replace("_", " "))

    def close(self) -> None:
        self._control.close()

    def update_as_slime(self) -> None:
        self._control.post("/pause_generation", {"mode": self._rng.choice(["abort", "retract"])})
        wait_until(lambda: is_at_rest(self._control), "a pause left pages held")
        self._control.get("/flush_cache")
        self._commit("/update_weights_from_disk", {"model_path": str(self._next())})
        self._control.post("/continue_generation")

    def update_as_prime_rl(self) -> None:
        self._control.post(f"/pause?mode={self._rng.choice(['keep', 'wait'])}")
        self._commit("/update_weights", {"weight_dir": str(self._next())})
        self._control.post("/resume")

    def update_unpaused(self) -> None:
        self._control.post("/weights/begin")
        self._control.post("/weights/upload", (self._next() / _FILE).read_bytes())
        self._commit("/weights/commit", {})

    def update_while_released(self) -> None:
        self._control.post("/release_memory_occupation")
        wait_until(lambda: is_at_rest(self._control), "a release left pages held")
        self._control.post("/resume_memory_occupation", {"tags": ["weights"]})
        self._commit("/update_weights_from_disk", {"model_path": str(self._next())})
        self._control.post("/resume_memory_occupation")

    def fail_to_update(self) -> None:
        before = self._control.get("/model_info")
        body = {"model_path": str(self._folders["broken"])}
        self._control.post("/update_weights_from_disk", body, status=400)
        if self._control.get("/model_info") != before:
            raise BenchError("a refused update changed the weights")

    def abort_all(self) -> None:
        self._control.post("/v1/abort_requests", {"abort_all": True})

    def _next(self) -> Path:
        self._weights = "B" if self._weights == "A" else "A"
        return self._folders[self._weights]

    def _commit(self, path: str, body: dict[str, str]) -> None:
        reply = json.loads(self._control.post(path, body))
        self._ledger.weights[reply["weight_version"]] = self._weights


class FlakyStore:
    """A local store, which the server reaches by a link. In an outage that leads to a file."""

    def __init__(self, parent: Path) -> None:
        self.folder, self.link = parent / "traces", parent / "store"
        self.folder.mkdir()
        self.link.symlink_to(self.folder)
        self.changes = 0  # Odd during an outage.
        self._no_folder = parent / "file"
        self._no_folder.touch()

    def was_out_since(self, changes: int) -> bool:
        return changes % 2 == 1 or changes != self.changes

    def go_out(self, seconds: float) -> None:
        self.changes += 1
        self._lead_to(self._no_folder)
        time.sleep(seconds)
        self._lead_to(self.folder)
        self.changes += 1

    def _lead_to(self, target: Path) -> None:
        fresh = self.link.with_suffix(".new")
        fresh.symlink_to(target)
        fresh.replace(self.link)
