"""Reading pictures. A picture, or a page of a TIFF stack, is one channel of pixel values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streambss.block import Array
from streambss.errors import InputError, import_optional, wrap_file_errors
from streambss.io.reader import FormatReader

CODECS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG", "tif": "TIFF", "tiff": "TIFF"}
CODECS |= {"bmp": "BMP", "pgm": "PPM", "ppm": "PPM", "webp": "WEBP"}
TIFF_SIGNATURES = (b"II", b"MM")
TIFF_BITS_PER_SAMPLE_TAG = 258
TIFF_ORIENTATION_TAG = 274
# The limit for the pages of a stack that are compressed or in colour, and so are held in memory.
MAX_DECODED_STACK_BYTES = 1 << 30


@dataclass(frozen=True)
class PictureMetadata:
    """The shape and dtype of a picture's pixel array, and whether it is a page of a stack."""

    shape: tuple[int, ...]
    dtype: str
    is_stack: bool = False


class StoredPage(NamedTuple):
    """A page whose pixels are consecutive in the file from byte `offset`, so it needs no codec."""

    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


def load_image(path: Path, page_index: int = 0) -> Any:
    """Load a picture as a Pillow image, rotated according to its EXIF orientation."""
    image_module = import_optional("PIL.Image", "pictures")
    # Given a path, Pillow memory-maps an uncompressed TIFF, and corrupts one that is rotated.
    with (
        wrap_file_errors(f"read {path}", Exception),
        path.open("rb") as file,
        image_module.open(file) as stored,
    ):
        if stored.format not in ("MPO", "TIFF") and getattr(stored, "n_frames", 1) > 1:
            raise InputError(f"{path} is an animation; save its frames as the pages of a TIFF")
        stored.seek(page_index)
        if stored.mode[0] not in "IF" and _has_deep_samples(stored):
            raise InputError(
                f"{path} has 16-bit colour or transparency, of which only 8 bits could be read; "
                "save it as 16-bit grey, one picture for each colour, or as 8-bit colour"
            )
        return import_optional("PIL.ImageOps", "pictures").exif_transpose(stored)


def _has_deep_samples(stored: Any) -> bool:
    """Return True if the file has more than 8 bits for each sample."""
    if stored.format == "TIFF":
        return bool(np.max(stored.tag_v2.get(TIFF_BITS_PER_SAMPLE_TAG, 1)) > 8)
    if stored.format == "PPM" and stored.tile[0].codec_name != "raw" and stored.mode != "1":
        return bool(stored.tile[0].args[-1] > 255)
    return stored.format == "PNG" and ";16" in stored.tile[0].args


def _decode_pixels(path: Path, page_index: int = 0) -> Array:
    picture = load_image(path, page_index)
    if picture.mode[0] not in "IF":
        picture = picture.convert("L" if picture.mode in ("1", "L", "LA") else "RGB")
    return np.asarray(picture)


def _open_tiff_pages(path: Path) -> list[StoredPage | Array]:
    """Return the pages of a TIFF, without its thumbnails."""
    tifffile = import_optional("tifffile", "pictures")
    with wrap_file_errors(f"read {path}", Exception), tifffile.TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)]
        if file.series[0].is_truncated:
            raise InputError(f"{path} lists only its first page; save it as BigTIFF or OME-TIFF")
        if len(pages) < 2:
            return [_decode_pixels(path, pages[0].index if pages else 0)]
        if len((axes := file.series[0].axes).rstrip("YXS")) > 1:
            raise InputError(
                f"{path} has the axes {axes}, so its pages are not channels; save one time point "
                "and one slice"
            )
        is_stored = [
            page.is_final
            and page.photometric == tifffile.PHOTOMETRIC.MINISBLACK
            and page.ndim == 2
            and page.dtype.kind in "iuf"
            and page.tags.valueof(TIFF_ORIENTATION_TAG, 1) == 1
            for page in pages
        ]
        size = sum(page.nbytes for page, stored in zip(pages, is_stored, strict=True) if not stored)
        if size > MAX_DECODED_STACK_BYTES:
            raise InputError(
                f"{path} decodes to {size:,} bytes, which is past the limit of "
                f"{MAX_DECODED_STACK_BYTES:,}; save it as uncompressed grey pages"
            )
        return [
            StoredPage(page.dataoffsets[0], page.dtype.newbyteorder(file.byteorder), page.shape)
            if stored
            else _decode_pixels(path, page.index)
            for page, stored in zip(pages, is_stored, strict=True)
        ]


class PictureReader(FormatReader):
    """Reads the uncompressed pages of a stack in chunks, and holds any other picture whole."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            is_tiff = file.read(2) in TIFF_SIGNATURES
        self._pages = _open_tiff_pages(path) if is_tiff else [_decode_pixels(path)]
        layouts = {(page.shape, page.dtype.name) for page in self._pages}
        if len(layouts) > 1:
            raise InputError(
                f"the pages of {path} must have one shape and type, not {sorted(layouts)}"
            )
        ((shape, dtype),) = layouts
        self.paths = (path,)
        self.column_count = len(self._pages)
        self.length = math.prod(shape)
        self.metadata = PictureMetadata(shape, dtype, is_stack=self.column_count > 1)

    def iter_rows(self, start: int, chunk_size: int) -> Iterator[Array]:
        path, length = self.paths[0], self.length or 0
        for row in range(start, length, chunk_size):
            columns = np.empty((self.column_count, min(chunk_size, length - row)))
            for column, page in zip(columns, self._pages, strict=True):
                if isinstance(page, np.ndarray):
                    column[:] = page.reshape(-1)[row : row + chunk_size]
                    continue
                offset = page.offset + row * page.dtype.itemsize
                with wrap_file_errors(f"read {path}, which may be truncated", ValueError):
                    values = np.fromfile(path, page.dtype, len(column), offset=offset)
                    column[:] = values.reshape(len(column))
            yield np.ascontiguousarray(columns.T)
