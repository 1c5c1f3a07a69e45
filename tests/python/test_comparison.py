import numpy as np
import pytest
from waybill import Mismatch, TraceError, find_mismatch, overlap

SERVER = np.tile([[0, 1], [2, 3]], (4, 1, 1))


def altered(*cells):
    trace = SERVER[..., ::-1].copy()
    for row, layer in cells:
        trace[row, layer, 0] = 7
    return trace


def test_overlap_counts_common_experts_in_any_order():
    assert overlap(SERVER, altered((0, 1), (3, 1))).tolist() == [1, 6 / 8]
    assert overlap(SERVER[:0], SERVER[:0]).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("cells", "logprobs", "expected"),
    [
        ([], [-1.05, -2], None),
        ([(3, 0), (1, 1)], [-9, -2], Mismatch(1, 1, (2, 3), (2, 7), None)),
        ([(3, 0), (3, 1)], [-1, -3], Mismatch(3, 0, (0, 1), (0, 7), (-2, -3))),
        ([(3, 0)], [-1.5, -2], Mismatch(2, None, (), (), (-1, -1.5))),
    ],
)
def test_the_first_token_and_layer_that_part_are_named(cells, logprobs, expected):
    assert find_mismatch(SERVER, altered(*cells), [-1, -2], logprobs) == expected


def test_a_mismatch_reads_as_a_sentence_and_nan_is_one():
    assert str(find_mismatch(SERVER, altered((3, 1)), [-2], [-3])) == (
        "token 3, MoE layer 1: the server took experts [2, 3] and the trainer [2, 7]; "
        "the next token has the log-probabilities -2.0000 and -3.0000"
    )
    assert find_mismatch(SERVER, SERVER, [-2], [np.nan]).position == 3


@pytest.mark.parametrize(
    "arguments", [(SERVER[1:],), (SERVER, [0], [0, 0]), (SERVER, [0] * 5, [0] * 5)]
)
def test_unequal_lengths_are_refused(arguments):
    with pytest.raises(TraceError, match="shapes"):
        find_mismatch(SERVER, *arguments)
