"""Writing pictures, through Pillow, and stacks of TIFF pages, through tifffile."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from streambss.block import Array, Block
from streambss.errors import InputError, import_optional
from streambss.io.encoder import OutputLayout, OutputTotals
from streambss.io.formats.npy import NpySpoolEncoder
from streambss.io.formats.pictures import CODECS, PictureMetadata, load_image
from streambss.io.reader import Header

SAVE_OPTIONS = {"JPEG": {"quality": 95}, "WEBP": {"lossless": 1}}


class PictureEncoder(NpySpoolEncoder):
    """Writes each column as a picture, or as a page of a stack, with the input's shape."""

    supports_range_writes = False

    def __init__(self, layout: OutputLayout) -> None:
        super().__init__(layout)
        picture = layout.get_metadata(PictureMetadata)
        if picture is None or layout.header is None:
            raise InputError(
                f"cannot write {layout.format}: the input is not a picture, so the width and "
                "height are unknown"
            )
        self.picture, self.header = picture, layout.header
        self.codec = CODECS[layout.format]
        self.pixel_dtype = np.dtype(picture.dtype)
        if self.codec != "TIFF" and self.pixel_dtype != np.uint8:
            self.pixel_dtype = np.dtype(np.uint16 if self.codec in ("PNG", "PPM") else np.uint8)

    @classmethod
    def needs_file_per_column(cls, format: str, header: Header | None) -> bool:
        picture = header and header.metadata
        is_stack = isinstance(picture, PictureMetadata) and picture.is_stack
        return not (is_stack and CODECS[format] == "TIFF")

    def encode_block(self, block: Block, totals: OutputTotals) -> bytes | Array:
        is_last_block = totals.row_count + len(block) == math.prod(self.picture.shape)
        if block.unmixing is not None and is_last_block:
            # A source's sign is arbitrary. Light is additive, so choose the sign that brightens the
            # mixtures.
            weights = np.linalg.pinv(block.unmixing).sum(axis=0)
            totals.signs = np.where(weights < 0, -1.0, 1.0).tolist()
        return super().encode_block(block, totals)

    def convert_partial(self, partial_path: Path, target: Path, totals: OutputTotals) -> None:
        shape = self.picture.shape
        if totals.row_count != math.prod(shape):
            raise InputError(
                f"cannot write {totals.row_count:,} samples as a picture of shape {shape}; "
                f"expected {math.prod(shape):,}"
            )
        chunks = self._iter_pixel_columns(partial_path, totals)
        if self.picture.is_stack and self.codec == "TIFF":
            self._write_stack(target, chunks)
        else:
            self._write_picture(target, np.hstack(list(chunks)).reshape(shape))

    def _iter_pixel_columns(self, partial_path: Path, totals: OutputTotals) -> Iterator[Array]:
        """Yield chunks of shape (columns, pixels), scaled if necessary to fit `pixel_dtype`."""
        signs = np.array([totals.signs[each.index] if totals.signs else 1 for each in self.columns])
        offsets, scales = np.zeros(len(signs)), np.ones(len(signs))
        if is_integer := self.pixel_dtype.kind != "f":
            limits = np.iinfo(self.pixel_dtype)
            low, high = np.sort(self.compute_column_limits(partial_path) * signs, axis=0)
            is_scaled = (np.rint(low) < limits.min) | (np.rint(high) > limits.max)
            if self.layout.kind in ("sources", "talkers") or self.picture.dtype.startswith("float"):
                is_scaled[:] = True
            else:
                low, high = np.minimum(low, 0), np.maximum(high, limits.max)
            offsets[is_scaled] = low[is_scaled]
            np.divide(limits.max, high - low, out=scales, where=is_scaled & (high > low))
        for rows in self.iter_partial_rows(partial_path):
            columns = np.multiply(rows.T, (signs * scales)[:, None], order="C")
            columns -= (offsets * scales)[:, None]
            if is_integer:
                columns[~np.isfinite(columns)] = 0
                np.rint(columns, out=columns)
            yield columns.astype(self.pixel_dtype)

    def _write_stack(self, target: Path, chunks: Iterator[Array]) -> None:
        """Write uncompressed pages, with the input's resolution and, in a copy, its description."""
        tifffile = import_optional("tifffile", "pictures")
        with tifffile.TiffFile(self.header.paths[0]) as original:
            page = original.pages.first
            is_whole_copy = self.layout.is_copy and len(self.columns) == len(original.pages)
            offset, _ = tifffile.imwrite(
                target,
                shape=(len(self.columns), *self.picture.shape),
                dtype=self.pixel_dtype,
                photometric="rgb" if len(self.picture.shape) > 2 else "minisblack",
                resolution=page.resolution,
                resolutionunit=page.resolutionunit,
                description=page.description.encode() if is_whole_copy else None,
                metadata=None,
                returnoffset=True,
            )
        page_bytes = math.prod(self.picture.shape) * self.pixel_dtype.itemsize
        with target.open("r+b") as file:
            for columns in chunks:
                for index, column in enumerate(columns):
                    file.seek(offset + index * page_bytes)
                    file.write(column.data)
                offset += columns[0].nbytes

    def _write_picture(self, target: Path, pixels: Array) -> None:
        """Write one picture. A copy keeps the input's alpha channel and metadata."""
        picture = import_optional("PIL.Image", "pictures").fromarray(pixels)
        options: dict[str, Any] = dict(SAVE_OPTIONS.get(self.codec, {}))
        index = self.columns[0].input_index
        if index is not None and not self.picture.is_stack:
            original = load_image(self.header.paths[index])
            keeps_alpha = original.has_transparency_data and self.codec in ("PNG", "TIFF", "WEBP")
            if keeps_alpha and picture.mode in ("L", "RGB"):
                picture.putalpha(original.convert("RGBA").getchannel("A"))
            # A CMYK profile does not describe the RGB values that the picture was converted to.
            keys = ("dpi", "exif") if original.mode == "CMYK" else ("dpi", "exif", "icc_profile")
            options |= {key: original.info[key] for key in keys if original.info.get(key)}
        picture.save(target, self.codec, **options)
