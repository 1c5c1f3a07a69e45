"""What two servers with the same weights must have in common."""

from typing import NamedTuple

from harness import Server, serve

SMALL_ENGINE = ("--max-model-len", 64, "--max-total-tokens", 256, "--max-num-batched-tokens", 64)


class Fingerprint(NamedTuple):
    checksum: str  # Of all the weights on the device, a draft layer's too.
    rollout: list  # Tokens with their log-probabilities.


def fingerprint_of(server: Server) -> Fingerprint:
    reply = server.post(
        "/generate",
        input_ids=[1, 280, 290, 300, 17, 42],
        sampling_params={"temperature": 0, "max_new_tokens": 12, "ignore_eos": True},
        return_logprob=True,
    )
    checksum = server.http.get("/model_info").json()["weight_checksum"]
    return Fingerprint(checksum, [each[:2] for each in reply["meta_info"]["output_token_logprobs"]])


def fingerprint(folder, *flags) -> Fingerprint:
    with serve(folder, *SMALL_ENGINE, *flags) as server:
        found = fingerprint_of(server)
    assert "has no place" not in server.log
    return found
