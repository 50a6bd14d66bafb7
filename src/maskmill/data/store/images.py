"""What a store knows of each image: whether it decodes, and which others it is a copy of."""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image

from maskmill.core import limits
from maskmill.data.images import decoding
from maskmill.data.sources.base import ReadImage
from maskmill.data.store.arrow import MappedTable

_SIDE = 16  # of a thumbnail, in pixels
_THUMBNAIL_BYTES = 3 * _SIDE**2
# A copy's thumbnail differs from the original's by at most this many levels of 255 in any pixel,
_MAX_DIFFERENCE = 40
# and on average by at most this share of its own contrast. So no two blank pages are copies.
_MAX_RELATIVE_DIFFERENCE = 0.15
# At one size nothing was resampled, so the limits are this much lower.
_SAME_SIZE_FACTOR = 0.5
_MAX_COARSE_DIFFERENCE = 12
_CANDIDATES = 8  # how many of the nearest evaluation images an image is compared with
_LOSSY_STARTS = (b"\xff\xd8", b"RIFF", b"\0\0\0")  # JPEG, WebP and AVIF
SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "aliases": pa.string(),  # joined by spaces
        "problem": pa.string(),  # empty for a usable image
        "size": pa.int64(),
        "file_hash": pa.uint64(),  # the first 8 bytes of the file's SHA-256
        "pixel_hash": pa.uint64(),  # the same of its pixels, to find a copy with other metadata
        "thumbnail": pa.binary(_THUMBNAIL_BYTES),  # to find a resized or recompressed copy
        "pixels": pa.int64(),
        "is_lossy": pa.bool_(),
        "low": pa.float64(),  # the extremes of an image of over 8 bits, and else NaN
        "high": pa.float64(),
        "content": pa.large_binary(),
    }
)
_UNUSABLE = dict.fromkeys(("size", "file_hash", "pixel_hash", "pixels"), 0) | {
    "is_lossy": False,
    "thumbnail": bytes(_THUMBNAIL_BYTES),
    "low": math.nan,
    "high": math.nan,
    "content": b"",
}


def _pixel_hash(image: Image.Image) -> int:
    digest = hashlib.sha256(str(image.size).encode())
    for top in range(0, image.height, 1024):
        digest.update(image.crop((0, top, image.width, min(image.height, top + 1024))).tobytes())
    return int.from_bytes(digest.digest()[:8])


def inspect(name: str, read: ReadImage, video: bool = False) -> dict[str, Any]:
    """Read, decode and hash one image. Return its row of SCHEMA, without "aliases".

    For a missing or unreadable image, "problem" says what is wrong. Of a video, one frame is
    decoded.
    """
    try:
        content = read(name)
        if len(content) > limits.IMAGE_BYTES:
            limit = limits.IMAGE_BYTES >> 20
            raise decoding.Unreadable(f"it is over {limit} MB, which is the limit")
        if video:
            from maskmill.data.images.video import frames

            image = frames(content, 1)[0]
        else:
            image = decoding.load(content)
    except (decoding.Unreadable, FileNotFoundError) as error:
        return {"name": name, "problem": str(error)} | _UNUSABLE
    is_deep = decoding.is_deep(image)
    low, high = decoding.extremes(image) if is_deep else (math.nan, math.nan)
    rgb = decoding.to_rgb(image)
    return {
        "name": name,
        "problem": "",
        "size": len(content),
        "file_hash": int.from_bytes(hashlib.sha256(content).digest()[:8]),
        "pixel_hash": _pixel_hash(image if is_deep else rgb),
        "thumbnail": rgb.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes(),
        "pixels": image.width * image.height,
        "is_lossy": content.startswith(_LOSSY_STARTS),
        "low": low,
        "high": high,
        "content": content,
    }


def described(part: MappedTable, video: bool = False) -> pa.Table:
    """Return an image part's table, without the files. Columns that it was built without are added.

    That decodes its images, which is slow.
    """
    table = part.table
    if "thumbnail" in table.column_names:
        return table.drop_columns("content")
    rows = []
    for number, old in enumerate(table.drop_columns("content").to_pylist()):
        new = inspect(old["name"], lambda _, n=number: table["content"][n].as_py(), video)  # type: ignore[misc]
        rows.append(old | new | {"problem": old["problem"], "content": b""})
    return pa.Table.from_pylist(rows, SCHEMA).drop_columns("content")


class Lookalikes:
    """Recognises resized and recompressed copies of some images, by their thumbnails."""

    def __init__(self, tables: Sequence[pa.Table]) -> None:
        from scipy.spatial import KDTree

        self._thumbnails = np.concatenate([self._pixels(table) for table in tables])
        self._sizes = np.concatenate([table["pixels"].to_numpy() for table in tables])
        self._is_lossy = np.concatenate([table["is_lossy"].to_numpy() for table in tables])
        self._tree = KDTree(self._coarse(self._thumbnails))

    @staticmethod
    def _pixels(table: pa.Table) -> NDArray[np.uint8]:
        joined = b"".join(table["thumbnail"].to_pylist())
        return np.frombuffer(joined, np.uint8).reshape(-1, _THUMBNAIL_BYTES)

    @staticmethod
    def _coarse(thumbnails: NDArray[np.uint8]) -> NDArray[np.floating]:
        """Return (images, 16): the brightness in a grid of four by four."""
        blocks = thumbnails.reshape(-1, 4, _SIDE // 4, 4, 3 * _SIDE // 4)
        return blocks.mean(axis=(2, 4)).reshape(-1, 16)

    def among(self, table: pa.Table) -> NDArray[np.bool_]:
        """Return a mask of the images in `table` that are copies of these."""
        thumbnails = self._pixels(table)
        distances, nearest = self._tree.query(
            self._coarse(thumbnails),
            _CANDIDATES,
            p=np.inf,
            distance_upper_bound=_MAX_COARSE_DIFFERENCE,
        )
        rows, ranks = np.nonzero(np.isfinite(distances))
        others = nearest[rows, ranks]
        pixels = thumbnails[rows].astype(np.float32)
        differences = np.abs(pixels - self._thumbnails[others])
        channels = pixels.reshape(-1, _SIDE**2, 3)
        contrast = np.abs(channels - channels.mean(axis=1, keepdims=True)).mean(axis=(1, 2))
        same_size = table["pixels"].to_numpy()[rows] == self._sizes[others]
        is_lossy = table["is_lossy"].to_numpy()[rows] | self._is_lossy[others]
        # Two lossless images of one size that differ at all were made to, as drawings are.
        slack = np.where(same_size, _SAME_SIZE_FACTOR * is_lossy, 1)
        is_alike = differences.max(axis=1) < slack * _MAX_DIFFERENCE
        is_alike &= differences.mean(axis=1) < slack * _MAX_RELATIVE_DIFFERENCE * contrast
        is_copy = np.zeros(len(thumbnails), bool)
        is_copy[rows[is_alike]] = True
        return is_copy


class StoredImages:
    """The images in a store's parts, as arrays by image number.

    value_range: the extremes of the images of over 8 bits, if each one's own would scale them
        differently. Otherwise None.
    """

    def __init__(self, paths: Sequence[Path], video: bool = False) -> None:
        self._paths = paths
        self._video = video
        self._open = functools.lru_cache(8)(lambda part: MappedTable(paths[part], "store").table)
        columns: dict[str, list[NDArray]] = {"broken": [], "file_hash": [], "pixel_hash": []}
        extremes: set[tuple[float, float]] = set()
        self.total_bytes = 0
        self._starts = [0]
        for table in self._tables():
            columns["broken"].append(pc.not_equal(table["problem"], "").to_numpy())
            columns["file_hash"].append(table["file_hash"].to_numpy().copy())
            columns["pixel_hash"].append(table["pixel_hash"].to_numpy().copy())
            deep = table.select(["low", "high"]).filter(pc.is_finite(table["low"]))
            extremes.update(zip(*deep.to_pydict().values(), strict=True))
            self.total_bytes += pc.sum(table["size"]).as_py()
            self._starts.append(self._starts[-1] + table.num_rows)
        self.broken = np.concatenate([np.zeros(0, bool), *columns["broken"]])
        self.file_hashes = np.concatenate([np.zeros(0, np.uint64), *columns["file_hash"]])
        self.pixel_hashes = np.concatenate([np.zeros(0, np.uint64), *columns["pixel_hash"]])
        self.value_range = None
        if len({decoding.scale_for(*pair) for pair in extremes}) > 1:
            self.value_range = [min(low for low, _ in extremes), max(high for _, high in extremes)]

    def _tables(self) -> Iterator[pa.Table]:
        return (described(MappedTable(path, "store"), self._video) for path in self._paths)

    def _part_of(self, image: int) -> int:
        return int(np.searchsorted(self._starts, image, side="right")) - 1

    def value(self, image: int, column: str) -> str:
        """Return an image's "name" or "problem"."""
        part = self._part_of(image)
        return self._open(part)[column][image - self._starts[part]].as_py()

    def delete_parts(self, images: NDArray[np.integer]) -> None:
        """Delete the parts that hold these images, so that the next build reads them again."""
        for part in set(map(self._part_of, images.tolist())):
            self._paths[part].unlink()

    def originals(self) -> NDArray[np.int64]:
        """Return, for each image, the number of the first one with the same pixels."""
        _, firsts, group_of = np.unique(self.pixel_hashes, return_index=True, return_inverse=True)
        return np.where(self.broken, np.arange(len(self.broken)), firsts[group_of])

    def lookalikes_of(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of the images that are resized or recompressed copies of the `chosen`."""
        if not chosen.any():
            return chosen
        masks = np.split(chosen, self._starts[1:-1])
        tables = [table.filter(mask) for table, mask in zip(self._tables(), masks, strict=True)]
        lookalikes = Lookalikes(tables)
        return np.concatenate([lookalikes.among(table) for table in self._tables()])
