"""From any mode and colour profile to 8-bit sRGB on white, which is what a viewer shows."""

import io

import numpy as np
from PIL import Image, ImageChops, ImageCms

# By a profile's colour space: the mode that it reads, and the modes of the pictures that it can describe.
_SPACES = {
    "RGB": ("RGB", {"RGB", "RGBA", "RGBX", "P", "PA"}),
    "GRAY": ("L", {"L", "LA"}),
    "CMYK": ("CMYK", {"CMYK"}),
}
_OVERSHOOT = 1.5  # resizing or sharpening leaves some floats past white
_PROBE = np.random.default_rng(0).bytes(4 * 1024)


def to_srgb(
    picture: Image.Image, num_bits: int | None = None, is_unsigned: bool = False, zero_is_white: bool = False
) -> Image.Image:
    """The other arguments say how the file stores a value, where that is known."""
    profile = picture.info.get("icc_profile")
    is_negative = zero_is_white and picture.mode.startswith(("I", "F"))  # Pillow inverts only up to 8 bits
    picture = _to_8_bits(picture, num_bits, is_unsigned)
    if is_negative:
        picture = ImageChops.invert(picture)
    transform = _transform(profile, picture.mode) if profile else None
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        alpha = picture.getchannel("A")
    picture = transform.point(picture.convert(transform.input_mode)) if transform else picture.convert("RGB")
    if alpha:
        picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    return picture


def _to_8_bits(picture: Image.Image, num_bits: int | None, is_unsigned: bool) -> Image.Image:
    """Pillow would clip deep values at 255, and leaves a transparent key at the file's depth."""
    key = picture.info.get("transparency")
    if picture.mode.startswith("I;16"):
        values = np.asarray(picture)
        picture = Image.fromarray((values >> (4 if num_bits == 12 else 8)).astype(np.uint8))
        if key is not None:
            picture.putalpha(Image.fromarray(values != key))
    elif picture.mode in ("I", "F"):  # these state no range, so take the narrowest usual one that holds them
        values = np.asarray(picture).view(np.uint32) if is_unsigned and picture.mode == "I" else np.asarray(picture)
        values = np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)
        slack = _OVERSHOOT if picture.mode == "F" else 1
        white = next((top for top in (1, 255, 65535) if values.max() <= top * slack), values.max())
        picture = Image.fromarray(np.rint(values * (255 / white)).clip(max=255).astype(np.uint8))
    elif key is not None and (picture.mode, num_bits) == ("RGB", 16):
        picture.info["transparency"] = tuple(value >> 8 for value in key)
    elif key is not None and picture.mode == "L" and num_bits in (2, 4) and key < 2**num_bits:
        picture.info["transparency"] = key * 255 // (2**num_bits - 1)
    return picture


def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is sRGB. As in a browser, one that is damaged or for another mode counts as absent."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        input_mode, modes = _SPACES[source.profile.xcolor_space.strip()]
        if mode not in modes:
            return None
        intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), input_mode, "RGB", intent, flags)
    except (OSError, KeyError, TypeError, ValueError, ImageCms.PyCMSError):
        return None
    # The many sRGB profiles differ by rounding, and a picture with one must equal the picture without.
    probe = Image.frombytes(input_mode, (1024, 1), _PROBE)
    change = np.asarray(transform.point(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None
