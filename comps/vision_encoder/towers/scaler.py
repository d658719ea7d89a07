"""Pillow's `resize` on several threads, with the same pixels."""

from concurrent.futures import ThreadPoolExecutor

from PIL import Image

_STRIP_PIXELS = 1 << 19  # a few milliseconds' work


class Scaler:
    """Pillow scales rows and then columns, each by itself and without the GIL. So each pass divides into strips."""

    def __init__(self, resample: int, num_threads: int) -> None:
        self._resample = resample
        self._num_threads = num_threads
        self._threads = ThreadPoolExecutor(num_threads, "scale")

    def __call__(self, picture: Image.Image, size: tuple[int, int]) -> Image.Image:
        width, height = size
        may_take_columns_first = picture.height - height > max(2 * (picture.width - width), 0)
        if may_take_columns_first or self._num_threads == 1:
            return picture.resize(size, self._resample)
        picture.load()  # which threads must not do at once
        return self._pass(self._pass(picture, (width, picture.height), by_rows=True), size, by_rows=False)

    def _pass(self, picture: Image.Image, size: tuple[int, int], by_rows: bool) -> Image.Image:
        if picture.size == size:
            return picture
        scaled, length = Image.new(picture.mode, size, None), size[by_rows]
        step = max(_STRIP_PIXELS // max(picture.size[not by_rows], size[not by_rows]), 64)

        def scale(start: int) -> None:
            end = min(start + step, length)
            box = (0, start, picture.width, end) if by_rows else (start, 0, end, picture.height)
            strip_size = (size[0], end - start) if by_rows else (end - start, size[1])
            scaled.paste(picture.crop(box).resize(strip_size, self._resample), box[:2])

        list(self._threads.map(scale, range(0, length, step)))
        return scaled
