"""Seeded pictures, and the URLs that carry them."""

import io
from base64 import b64encode

import numpy as np
from PIL import Image


def picture(height: int, width: int, seed: int = 0) -> Image.Image:
    """Noise, on which a filter overshoots and every tap counts."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def encoded(image: Image.Image, kind: str = "png", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(source: Image.Image | bytes) -> str:
    file = source if isinstance(source, bytes) else encoded(source, compress_level=0)
    return "data:image/png;base64," + b64encode(file).decode()
