"""Under `debug_mode`, row t of a trace holds t, however that row was come by."""

import json

import numpy as np
import pytest
import waybill
from harness import replay_flags, serve
from server.calls import COMPLETIONS, metrics
from server.trace_forms import SUMS, Way

# Chunks, drafts, and too few pages for the choices, which are pre-empted.
SCHEDULE = [
    *("--threads", 1, "--max-model-len", 320, "--max-total-tokens", 384),
    *("--max-num-batched-tokens", 48),
    *("--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})),
]
PROMPT = list(range(3, 240))
GROUP = {"n": 3, "max_tokens": 40, "ignore_eos": True, "seed": 1}
POSITIONS = np.broadcast_to(np.arange(len(PROMPT) + 39)[:, None, None], (len(PROMPT) + 39, 3, 3))


@pytest.mark.parametrize(
    ("store", "dtype"),
    [("local", "int64"), ("redis", "uint16"), ("rdma", "int64")],
    indirect=["store"],
)
def test_a_store_gets_positions_which_the_package_refuses(store, dtype):
    with serve(*store.flags(debug_mode=True, pad_to_max_len=True), *SCHEDULE) as server:
        for user in "cold", "cached":
            server.post(COMPLETIONS, prompt=PROMPT, user=user, **GROUP)
        now = metrics(server)
        assert now["fastdeploy:prefix_cache_token_num"] > 0
        assert now['vllm:num_preemptions_total{engine="0",model_name="sums"}'] > 0
        assert len(store.keys()) == 6
        for key in sorted(store.keys()):
            assert store.record(key)["dtype"] == dtype
            np.testing.assert_array_equal(store.read(key), POSITIONS)
        with pytest.raises(waybill.TraceError, match="debug_mode"):
            store.reader.read("cold")


def test_a_reply_gets_positions_from_its_start(tmp_path):
    flags = replay_flags(tmp_path, routing_store_type="response", debug_mode=True)
    with serve(*flags, *SCHEDULE) as server:
        for _, trace in Way(server, "response", COMPLETIONS, SUMS).roll_out(
            PROMPT, start=9, **GROUP
        ):
            np.testing.assert_array_equal(trace, POSITIONS[9:])
