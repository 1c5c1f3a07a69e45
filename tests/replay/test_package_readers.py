"""The Python package reads each store as that store's own client does."""

import asyncio

import numpy as np
import pytest
import waybill
from harness import serve
from server.calls import COMPLETIONS, complete

READERS = {
    "LocalStore": lambda store: waybill.LocalStore(store.folder),
    "RedisStore": lambda store: waybill.RedisStore(store.valkey.url),
    "RdmaStore": lambda store: waybill.P2PStore(store.client),
}
FUSED = {"use_fused_put": True, "routing_dtype": "auto"}
PADDED = {"pad_to_max_len": True}


@pytest.mark.parametrize(
    ("store", "options"),
    [("local", FUSED), ("redis", {}), ("rdma", PADDED), ("rdma", FUSED)],
    ids=["local", "redis", "rdma", "rdma-fused"],
    indirect=["store"],
)
def test_the_package_gets_the_same_array(store, options):
    reader = READERS[type(store).__name__](store)

    async def read_in_a_running_loop(key):
        return reader.read(key)

    with serve(*store.flags(**options), "--threads", 1) as server:
        choice = complete(server, user="sum")
        trace = reader.read("sum", choice["prompt_token_ids"] + choice["token_ids"])
        assert trace.dtype == np.int32
        assert np.array_equal(trace, store.read("sum"))

        server.post(COMPLETIONS, user="empty", prompt=[3], max_tokens=0)
        assert asyncio.run(read_in_a_running_loop("empty")).shape == (0, 3, 3)
        with pytest.raises(waybill.TraceError, match="no trace 'absent'"):
            reader.read("absent")
