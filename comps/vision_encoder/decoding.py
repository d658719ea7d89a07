"""From an image file to an upright RGB picture."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..common.errors import BadInputError

# Only formats that Pillow decodes by itself: for some others it would start a program such as Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

Image.MAX_IMAGE_PIXELS = None  # `decode` has a limit of its own, with a message for the user


def decode(data: bytes, max_pixels: int) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > max_pixels:
            raise BadInputError(f"the image has {picture.width}x{picture.height} pixels; the limit is {max_pixels}")
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return _to_rgb(picture)
    except BadInputError:
        raise
    except UnidentifiedImageError:
        raise BadInputError(f"cannot decode the image: it is not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        raise BadInputError(f"cannot decode the image: {error}") from None


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip these at 255
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
