"""A row's images: bytes, a data URL, or a path beside the data file."""

import base64
import binascii
import io
import math
from pathlib import Path
from typing import Any

from yeto.errors import quoted
from yeto.tasks.data.cells import BadRow

MAX_IMAGES = 16
MAX_IMAGE_MIB = 20
MAX_MEGAPIXELS = 32


def _bytes_of(image: Any, folder: Path) -> bytes:
    if isinstance(image, dict):
        image = image.get("bytes") or image.get("path") or image.get("image")
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str):
        raise BadRow(f"an image must be bytes, a path or a data URL, not {quoted(image)}.")
    try:
        if image.startswith("data:"):
            return base64.b64decode(image.partition(",")[2])
        with (folder / image.removeprefix("file://")).open("rb") as file:
            return file.read((MAX_IMAGE_MIB << 20) + 1)
    except (OSError, ValueError, binascii.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadRow(
            f"the image {quoted(image)} cannot be read: {cause}. A path is relative to the data file."
        ) from None


def _scale(entry: Any, pixels: int) -> float:
    """The factor for each side, so that the image keeps the limits that verl's rows may give it."""
    limits = entry if isinstance(entry, dict) else {}
    least, most = limits.get("min_pixels") or 1, limits.get("max_pixels") or MAX_MEGAPIXELS * 1e6
    if not all(isinstance(limit, int | float) for limit in (least, most)) or not 0 < least <= min(
        most, MAX_MEGAPIXELS * 1e6
    ):
        raise BadRow("an image's `min_pixels` and `max_pixels` must be numbers above 0, in that order. Correct them.")
    return math.sqrt(min(max(pixels, least), most) / pixels)


def read_images(cell: Any, folder: Path) -> list[bytes]:
    """Each as an upright RGB image on white, since engines differ in what they make of anything else."""
    from PIL import Image, ImageOps

    cells = cell if isinstance(cell, list) else [cell]
    if len(cells) > MAX_IMAGES:
        raise BadRow(f"has {len(cells)} images, and the limit is {MAX_IMAGES}.")
    images = []
    for number, entry in enumerate(cells, 1):
        data = _bytes_of(entry, folder)
        too_large = BadRow(
            f"image {number} passes the limit of {MAX_IMAGE_MIB} MiB or {MAX_MEGAPIXELS} megapixels. Shrink it."
        )
        try:
            image = Image.open(io.BytesIO(data))
            if len(data) > MAX_IMAGE_MIB << 20 or image.width * image.height > MAX_MEGAPIXELS * 1e6:
                raise too_large
            image.load()
        except Image.DecompressionBombError:
            raise too_large from None
        except (OSError, ValueError, SyntaxError):
            raise BadRow(f"image {number} is no readable image. Save it as PNG or JPEG.") from None
        scale = _scale(entry, image.width * image.height)
        is_plain = image.mode == "RGB" and image.format in ("PNG", "JPEG") and not image.has_transparency_data
        if scale != 1 or not is_plain or image.getexif():
            upright = ImageOps.exif_transpose(image).convert("RGBA")
            rounded = math.floor if scale < 1 else math.ceil
            upright = upright.resize((max(1, rounded(upright.width * scale)), max(1, rounded(upright.height * scale))))
            buffer = io.BytesIO()
            Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB").save(buffer, "PNG")
            data = buffer.getvalue()
        images.append(data)
    return images
