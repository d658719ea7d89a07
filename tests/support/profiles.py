"""ICC colour profiles, and pictures converted to them by plain arithmetic, with no colour library."""

import itertools
import struct

import numpy as np
from PIL import Image

# From linear RGB to XYZ under D50.
_SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
_P3 = np.array([[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]])
_D50 = (0.9642, 1, 0.8249)


def _fixed(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _linear(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def _encoded(values):
    return np.where(values <= 0.0031308, values * 12.92, 1.055 * values.clip(0) ** (1 / 2.4) - 0.055)


def _profile(kind, space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(_D50)} | tags
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    size = start + len(body)
    return (
        struct.pack(">I4xI12s12x4s28x12s48x", size, 0x02100000, kind + space + connection, b"acsp", _fixed(_D50))
        + table
        + body
    )


def _curve(values):
    return b"curv\0\0\0\0" + struct.pack(">I", len(values)) + np.rint(values * 65535).astype(">u2").tobytes()


def _rgb_profile(matrix):
    tags = {
        name + b"XYZ": b"XYZ \0\0\0\0" + _fixed(column)
        for name, column in zip((b"r", b"g", b"b"), matrix.T, strict=True)
    }
    curve = _curve(_linear(np.linspace(0, 1, 256)))
    return _profile(b"mntr", b"RGB ", b"XYZ ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve))


def _press_profile():
    """A press whose cyan ink is red, and whose others are black."""
    white, red, black = (255, 128, 128), (138, 128 + 81, 128 + 70), (0, 128, 128)  # in 8-bit Lab
    corners = [black if any(rest) else red if cyan else white for cyan, *rest in itertools.product((0, 1), repeat=4)]
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(np.eye(3).flat)
    table += bytes(range(256)) * 4 + bytes(itertools.chain(*corners)) + bytes(range(256)) * 3
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table, b"A2B1": table})


SRGB, DISPLAY_P3, RED_PRESS = _rgb_profile(_SRGB), _rgb_profile(_P3), _press_profile()
LINEAR_GREY = _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _curve(np.array([0, 1]))})


def in_display_p3(picture):
    linear = _linear(np.asarray(picture) / 255) @ (np.linalg.inv(_P3) @ _SRGB).T
    return Image.fromarray(np.rint(_encoded(linear).clip(0, 1) * 255).astype(np.uint8))


def in_linear_grey(picture):
    return Image.fromarray(np.rint(_linear(np.asarray(picture) / 255) * 255).astype(np.uint8))
