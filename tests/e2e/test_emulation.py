"""The emulation that judges the server first meets the schemes' own test vectors."""

from dataclasses import replace

import pytest
import torch
from e2e.emulation import (
    W4A8,
    W4AFP8,
    combine,
    multiply,
    quantize_rows,
    quantize_weights,
    softmax_with_bf16_terms,
    to_e4m3,
)


@pytest.fixture
def weights(device):
    return (37 * torch.arange(256, device=device)[None] ** 2 % 101 - 50) / 64


@pytest.fixture
def rows(device):
    return (29 * torch.arange(256, device=device)[None] ** 2 % 53 - 26) / 8


def as_hex(values):
    """The big-endian bits of each value."""
    raw = values.flatten().contiguous().view(torch.uint8).view(values.numel(), -1).flip(1)
    return " ".join(bytes(value).hex().upper() for value in raw.tolist())


def test_e4m3_rounds_to_even_and_saturates(device):
    tiny = [-0.0, 2**-10, 1.5 * 2**-10, 3 * 2**-10, 7.5 * 2**-9]
    values = torch.tensor([*tiny, 1.0625, 1.1875, 432, 465, -1e9], device=device)
    assert as_hex(to_e4m3(values)) == "80 00 01 02 08 38 3A 7E 7E FE"


def test_int4_weights(weights):
    codes, scales = quantize_weights(weights, W4AFP8)
    assert codes[0, 0, :8].tolist() == [1, 0, 1, -1, -2, -8, 1, -8]
    assert codes.sum(dim=2).tolist() == [[-61, -55]]
    assert as_hex(scales) == "3C57E778 3C516D4F"


@pytest.mark.parametrize(
    ("scheme", "first_codes", "scales", "output"),
    [
        (W4AFP8, "E2 D6 E7 61", "3E44DB6E", 0x41FE51E3),
        (replace(W4AFP8, activation_span="group"), "E3 D8 E9 63", "3E26924A 3E44DB6E", 0x42004B7C),
        (W4A8, "F3 FB EB 0C", "3F12E5CC 3F2D9B36", 0x41FA0B0E),
    ],
    ids=["e4m3_row", "e4m3_group", "int8_group"],
)
def test_one_output(scheme, first_codes, scales, output, weights, rows):
    codes, found_scales = quantize_rows(rows, scheme)
    element = torch.int8 if scheme.activation == "int8" else torch.float8_e4m3fn
    assert as_hex(codes[0, 0, :4].to(element)) == first_codes
    assert as_hex(found_scales) == scales
    expected = torch.tensor(output, dtype=torch.int32).view(torch.float32).item()
    assert multiply(rows, weights, scheme).item() == pytest.approx(expected, rel=1e-5)


def test_combine_sums_by_halves():
    outputs = torch.tensor([1.0, 256, 1, 1, 0, -256])
    assert combine(outputs.__getitem__, 0, 6) == 1


def test_softmax_terms_are_rounded_relative_to_their_segments_first_page():
    """1/3 rounds to 171/512 and 5/3 to 213/128. That page's peak is 1, which stays as it is."""
    weights = torch.zeros(260)
    weights[[0, 1, 64, 256]] = torch.tensor([3.0, 1, 5, 1])
    shares = softmax_with_bf16_terms(weights.log())[[0, 1, 64, 256]] * weights.sum()
    assert shares.tolist() == pytest.approx([3, 3 * 171 / 512, 3 * 213 / 128, 1], rel=1e-5)
