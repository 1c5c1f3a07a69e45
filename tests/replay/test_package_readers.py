"""The Python package reads each store as that store's own client does."""

import asyncio
import subprocess

import numpy as np
import pytest
import waybill
from harness import program, serve
from replay.stores import LocalStore
from server.calls import COMPLETIONS, complete

FUSED = {"use_fused_put": True, "routing_dtype": "auto"}
PADDED = {"pad_to_max_len": True}


@pytest.mark.parametrize(
    ("store", "options"),
    [("local", FUSED), ("redis", {}), ("rdma", PADDED), ("rdma", FUSED)],
    ids=["local", "redis", "rdma", "rdma-fused"],
    indirect=["store"],
)
def test_the_package_gets_the_same_array_saves_it_and_deletes_it(store, options, tmp_path):
    reader = store.reader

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

        copy = LocalStore(tmp_path / "copy")
        for key in "sum", "empty":
            reader.save(key, copy.folder)
        assert np.array_equal(copy.read("sum"), trace)
        subprocess.run([program(), "trace", "diff", copy.folder, copy.folder], check=True)

        reader.delete("sum")
        assert store.keys() == {"empty"}
        reader.delete("empty")
        assert not (store.client.list() if isinstance(reader, waybill.P2PStore) else store.keys())


def test_deleting_spares_what_waybill_did_not_write(local):
    with serve(*local.flags(), "--threads", 1) as server:
        complete(server, user="sum")
    (local.folder / "theirs").mkdir()
    (local.folder / "sum" / "notes.txt").touch()
    local.reader.delete("sum")
    with pytest.raises(waybill.TraceError, match="no trace"):
        local.reader.delete("theirs")
    assert {path.name for path in local.folder.rglob("[!.]*")} == {"theirs", "sum", "notes.txt"}
