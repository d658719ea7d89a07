"""From an image file to an upright sRGB picture."""

import io

import pi_heif  # type: ignore[import-untyped]
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from ..common.errors import BadInputError
from .colour import to_srgb
from .formats import FORMATS, format_name, why_refused

DECODER = f"3 pillow {PIL.__version__} heif {pi_heif.__version__}"
"""Goes into every image's key. Raise the first number with any change that gives a file other pixels."""

MAX_SIDE = 200_000  # resizing needs memory by the length of a side, however thin the picture is

_PNG_DEPTH_AT = 24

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
        size = f"{picture.width}x{picture.height}"
        if picture.width * picture.height > max_pixels:
            raise BadInputError(f"the image has {size} pixels; the limit is {max_pixels}")
        if max(picture.size) > MAX_SIDE:
            raise BadInputError(f"the image has {size} pixels; the limit for a side is {MAX_SIDE}")
        picture.load()
        turn, num_bits = _turn(picture), _depth(picture, data)
        tags = picture.tag_v2 if isinstance(picture, TiffImageFile) else None
        return to_srgb(
            picture if turn is None else picture.transpose(turn),
            num_bits,
            is_unsigned=tags is not None and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1,
            zero_is_white=tags is not None and tags.get(ExifTags.Base.PhotometricInterpretation) == 0,
        )
    except BadInputError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        raise BadInputError(f"cannot decode the image: {_cause(data, error)}") from None


def _cause(data: bytes, error: Exception) -> str:
    name = format_name(data)
    if isinstance(error, UnidentifiedImageError):
        return f"the {name} file is damaged, cut short or of an unusual kind" if name else why_refused(data)
    return f"the {name or 'image'} file is damaged or cut short ({str(error).strip()})"


def _depth(picture: Image.Image, data: bytes) -> int | None:
    if picture.format == "TIFF":
        depth = picture.getexif().get(ExifTags.Base.BitsPerSample)
        return depth if isinstance(depth, int) else None
    return data[_PNG_DEPTH_AT] if picture.format == "PNG" else None


def _turn(picture: Image.Image) -> Image.Transpose | None:
    """Reads that one tag: Pillow's own function rewrites all the metadata, and fails on any flaw in it."""
    try:
        return _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # broken metadata does not make a broken picture
        return None
