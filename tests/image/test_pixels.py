"""Decoding and scaling give the bytes that Pillow and transformers give a trainer."""

import io
import random
import struct
import subprocess
import zlib

import pytest
from harness import program
from image.pictures import data_url, encoded, picture
from PIL import Image
from transformers.models.ernie4_5_vl_moe.image_processing_pil_ernie4_5_vl_moe import smart_resize

CELL = 28 * 28


def run(file, least=4 * CELL, most=6177 * CELL):
    command = [program("image_driver"), str(least), str(most)]
    return subprocess.run(command, input=data_url(file).encode(), capture_output=True, check=False)


def assert_as_pillow(file, least=4 * CELL, most=6177 * CELL):
    original = Image.open(io.BytesIO(file)).convert("RGB")
    height, width = smart_resize(original.height, original.width, 28, least, most)
    result = run(file, least, most)
    assert result.returncode == 0, result.stderr
    ours = Image.open(io.BytesIO(result.stdout))
    assert ours.size == (width, height), original.size
    same = ours.tobytes() == original.resize(ours.size, Image.Resampling.BICUBIC).tobytes()
    assert same, original.size


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(height, width, lines=b"", depth=8, colour=2, interlaced=False):
    """For the kinds that Pillow reads and cannot write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(lines)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)


# Ties of both parities, whole cells, the least image, and the two orders of Pillow's passes.
@pytest.mark.parametrize(
    "size", [(70, 98), (56, 84), (10, 300), (1, 1), (200, 1), (2020, 20), (2000, 20), (20, 2020)]
)
def test_scaling_at_the_edges_of_the_rules(size):
    assert_as_pillow(encoded(picture(*size)))


def test_scaling_up_and_down_to_any_range():
    sizes = random.Random(0)
    for seed in range(40):
        least = sizes.randint(1, 30 * CELL)
        file = encoded(picture(sizes.randint(3, 400), sizes.randint(3, 400), seed))
        assert_as_pillow(file, least, least + sizes.randint(0, 30 * CELL))


def test_every_kind_of_png_and_jpeg():
    rgb = picture(45, 67)
    translucent = Image.merge("RGBA", [*rgb.split(), picture(45, 67, 1).convert("L")])
    files = [encoded(translucent.convert(mode)) for mode in ("RGBA", "LA", "L", "1", "P")]
    files += [encoded(rgb.quantize(4), bits=2, transparency=1)]
    files += [raw_png(3, 2, (b"\0" + bytes(range(40, 160, 10))) * 3, depth=16)]
    files += [raw_png(2, 2, b"\0abc\0ABC\0klmxyz", interlaced=True)]
    files += [encoded(rgb, "jpeg", subsampling=subsampling) for subsampling in range(3)]
    files += [encoded(rgb, "jpeg", progressive=True), encoded(rgb.convert("L"), "jpeg")]
    files += [encoded(Image.merge("CMYK", translucent.split()), "jpeg")]
    for file in files:
        assert_as_pillow(file)


def test_flaws_of_cameras_and_editors_that_change_no_pixel():
    jpeg = encoded(picture(45, 67), "jpeg")
    frame, scan = jpeg.index(b"\xff\xc0"), jpeg.index(b"\xff\xda")
    assert_as_pillow(jpeg[:frame] + b"stray" + jpeg[frame:])
    assert_as_pillow(jpeg[:-2] + bytes(40) + jpeg[-2:] + b"a trailer")
    assert_as_pillow(jpeg.replace(b"JFIF\0\1", b"JFIF\0\2"))
    assert_as_pillow(jpeg[: scan + 11] + bytes(3) + jpeg[scan + 14 :])  # No range of coefficients.


def test_a_fault_in_base64_is_named():
    command = [program("image_driver"), str(CELL), str(CELL)]
    result = subprocess.run(command, input=b"data:image/png;base64,iVBO%2B", capture_output=True)
    assert b"base64 holds '%'" in result.stderr


def test_what_cannot_be_read_exactly_or_is_too_large_is_refused():
    png, jpeg = encoded(picture(40, 40)), encoded(picture(40, 40), "jpeg")
    frame = jpeg.index(b"\xff\xc0") + 5
    for file, fault in [
        (raw_png(100_000, 100_000), "100000x100000, which is over"),
        (jpeg[:frame] + struct.pack(">HH", 60_000, 50_000) + jpeg[frame + 4 :], "50000x60000"),
        (encoded(picture(201, 1)), "at most 200 times"),
        (png[: len(png) // 2], "PNG is broken"),
        (png[:100] + bytes(50) + png[150:], "PNG is broken"),
        (jpeg[:-200], "JPEG is broken"),
        (jpeg[:2], "JPEG is broken"),
        (jpeg[: frame - 5] + b"stray" + jpeg[frame - 5 : -200], "JPEG is broken"),
        (jpeg[:-200] + jpeg[-2:], "JPEG is broken"),
        (raw_png(1, 1, bytes(3), depth=16, colour=0), "16-bit grey"),
        (encoded(picture(8, 8), "gif"), "neither PNG nor JPEG"),
        (b"", "neither PNG nor JPEG"),
    ]:
        result = run(file)
        assert (result.returncode, fault in result.stderr.decode()) == (1, True), result.stderr
