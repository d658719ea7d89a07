"""From an image file to an upright RGB picture."""

import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ..common.errors import BadInputError

# Only formats that Pillow decodes by itself: for some others it would start a program such as Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

# What puts a picture upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # `decode` has a limit of its own, with a message for the user


def decode(data: bytes, max_pixels: int) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > max_pixels:
            raise BadInputError(f"the image has {picture.width}x{picture.height} pixels; the limit is {max_pixels}")
        picture.load()
        turn = _turn(picture)
        return _to_rgb(picture if turn is None else picture.transpose(turn))
    except BadInputError:
        raise
    except UnidentifiedImageError:
        raise BadInputError(f"cannot decode the image: it is not {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        raise BadInputError(f"cannot decode the image: {error}") from None


def _turn(picture: Image.Image) -> Image.Transpose | None:
    """Reads that one tag: Pillow's own function rewrites all the metadata, and fails on any flaw in it."""
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata does not make a broken picture
        return None


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip these at 255
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):  # these state no range, so take the narrowest usual one that holds them
        values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0).clip(0)
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
        picture = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
