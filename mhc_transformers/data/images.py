"""Images, for inspecting a vision stack."""

import os
from pathlib import Path
from typing import Any

from .layouts import as_data
from .sources import Files

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


def list_images(data: Any) -> list:
    """The image files under a directory, or the images of a list. Empty for any other data."""
    source = as_data(data).source
    source = source[0] if isinstance(source, Files) and len(source) == 1 else source
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        return sorted(p for p in Path(source).rglob("*") if p.suffix.lower() in SUFFIXES and p.name[0] != ".")
    return source if isinstance(source, list) and all(hasattr(item, "getpixel") for item in source) else []


def compute_pixel_values(images: list, processor: Any) -> Any:
    from transformers.image_utils import load_image

    opened = [load_image(str(image) if isinstance(image, Path) else image) for image in images]
    return getattr(processor, "image_processor", processor)(opened, return_tensors="pt").pixel_values
