"""A frozen image network, from timm or transformers, whose features stand in for patches."""

import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from maskmill.core import watchdog
from maskmill.core.errors import InputError, warn
from maskmill.core.settings import BackboneSettings
from maskmill.data.fetch import hub
from maskmill.data.images.squares import to_squares
from maskmill.data.store.arrow import matrix_column, table_writer
from maskmill.data.store.reading import Store

_BATCH_SIZE = 32
# Features from fp16 may be this far from those of fp32, as a share of their length.
_HALF_TOLERANCE = 0.01
Encoder = Callable[[Sequence[Image.Image]], NDArray[np.float16]]


@dataclass(frozen=True)
class _Network:
    """A network's forward pass, with the per-channel mean and std that normalise its input.

    `forward` maps (images, 3, size, size) to (images, width, rows, columns) or, for a transformer,
    to (images, tokens, width).
    """

    forward: Callable[[Tensor], Tensor]
    mean: Sequence[float]
    std: Sequence[float]


def _from_timm(folder: Path, size: int, device: str) -> _Network:
    import timm

    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    if hasattr(network, "patch_embed") and hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(size, size))
    network.to(device)

    def forward(pixels: Tensor) -> Tensor:
        features = network.forward_features(pixels)
        channels_last = features.ndim == 4 and features.shape[1] != network.num_features
        return features.permute(0, 3, 1, 2) if channels_last else features

    return _Network(forward, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])


def _from_transformers(folder: Path, device: str) -> _Network:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model, loading_info = AutoModel.from_pretrained(folder, output_loading_info=True)
    if missing := sorted(name for name in loading_info["missing_keys"] if "pooler." not in name):
        raise ValueError(f"its weights lack {missing[0]}")
    # Of a model with two towers, such as CLIP, only the image tower is used.
    network = getattr(model, "vision_model", model).float().eval().to(device)
    accepted = inspect.signature(network.forward).parameters
    if "pixel_values" not in accepted:
        raise ValueError("it takes no images")
    options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in accepted else {}
    if hasattr(network.config, "mask_ratio"):
        raise ValueError("a masked autoencoder drops and shuffles its patches")

    def forward(pixels: Tensor) -> Tensor:
        return network(pixel_values=pixels, **options).last_hidden_state

    processor = hub.read_processor(str(folder))
    if not {"image_mean", "image_std"} <= processor.keys():
        raise InputError(
            f"{folder}: this backbone does not say how its pixels are scaled. Put a "
            f"{hub.PROCESSOR_FILE} there, with the `image_mean` and `image_std` of its training."
        )
    return _Network(forward, processor["image_mean"], processor["image_std"])


def _crop(image: Image.Image, row: int, column: int, grid: int) -> Image.Image:
    """Return one cell of the image. It has at least one pixel."""
    left, right = (n * image.width // grid for n in (column, column + 1))
    top, bottom = (n * image.height // grid for n in (row, row + 1))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


class Backbone:
    """A frozen image network. `models` is the folder in which downloaded models are kept."""

    def __init__(
        self, settings: BackboneSettings, models: Path | None = None, device: str = "cpu"
    ) -> None:
        folder = hub.network_folder(settings.name, models)
        is_timm = "architecture" in hub.read_config(folder)
        if not (is_timm or (models and folder.is_relative_to(models))):
            # The workflow has not downloaded this model, so fetch its processor file if it has one.
            hub.read_processor(settings.name, models)
        self.settings = settings
        self._device = device
        try:
            if is_timm:
                self._network = _from_timm(folder, settings.size, device)
            else:
                self._network = _from_transformers(folder, device)
            self.width: int = self.features([Image.new("RGB", (1, 1))]).shape[3]
        except InputError:
            raise
        except Exception as error:  # Each architecture fails in its own way.
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(
                f"images.backbone: {settings.name} gives no features at {settings.size} px "
                f"({reason}). Name an image model of timm or transformers, such as "
                "facebook/dinov2-small, and a `size` that it takes."
            ) from None

    def features(self, images: Sequence[Image.Image]) -> NDArray[np.float16]:
        """Return (images, grid, grid, width): from one pass, or with `crops` from one per cell."""
        grid = self.settings.grid
        if not self.settings.crops:
            return self._cells(images, grid)
        cells = [
            self._cells([_crop(image, row, column, grid) for image in images], 1)
            for row, column in np.ndindex(grid, grid)
        ]
        return np.concatenate(cells, axis=1).reshape(len(images), grid, grid, -1)

    @torch.inference_mode()
    def _cells(self, images: Sequence[Image.Image], grid: int) -> NDArray[np.float16]:
        """Return the features of each image, resized to a square, as (images, grid, grid, width).

        The network's last feature map is averaged down to the grid, and each cell is
        standardised. If the network has a class token, every cell gets a copy of it too.
        """
        side = self.settings.size
        network = self._network
        pixels = torch.from_numpy(to_squares(images, side)).to(self._device).double()
        mean, std = (pixels.new_tensor(values) for values in (network.mean, network.std))
        maps = network.forward(((pixels / 255 - mean) / std).float().permute(0, 3, 1, 2)).float()
        class_token = None
        if maps.ndim == 3:
            # The tokens end with a square of patches. A class token and registers may come first.
            rows = math.isqrt(maps.shape[1])
            if maps.shape[1] > rows**2:
                class_token = maps[:, 0]
            maps = maps[:, -(rows**2) :].transpose(1, 2).unflatten(2, (rows, rows))
        parts = [F.adaptive_avg_pool2d(maps, grid).permute(0, 2, 3, 1)]
        if class_token is not None:
            parts.append(class_token[:, None, None].expand_as(parts[0]))
        standardised = [F.layer_norm(part, part.shape[3:]) for part in parts]
        return torch.cat(standardised, dim=3).half().cpu().numpy()


def in_half_precision(encode: Encoder, device: str) -> Encoder:
    """Return a version of `encode` that computes in fp16, wherever that gives the same features.

    The first batch is compared with fp32, which is used throughout if they differ. A later batch
    that overflows is computed again in fp32.
    """
    is_safe = None

    def encode_in_half(images: Sequence[Image.Image]) -> NDArray[np.float16]:
        nonlocal is_safe
        if is_safe is False:
            return encode(images)
        with torch.autocast(device, torch.float16):
            features = encode(images)
        if is_safe and np.isfinite(features).all():
            return features
        exact = encode(images)
        if is_safe is None:
            rows = exact.astype(float).reshape(len(images), -1)
            errors = np.linalg.norm(features.reshape(rows.shape) - rows, axis=1)
            is_safe = bool((errors <= _HALF_TOLERANCE * np.linalg.norm(rows, axis=1)).all())
            if not is_safe:
                warn("this network gives other features in fp16, so they are computed in fp32.")
        return exact

    return encode_in_half


def write_features(
    path: Path,
    store: Store,
    encode: Encoder,
    device: str = "cpu",
    report: Callable[[int, int], None] = lambda *_: None,
) -> None:
    """Write an Arrow file with one row for each image of `store`: its flattened features.

    `device` is where `encode` computes. A GPU does so in half precision.
    """
    sample = encode([Image.new("RGB", (1, 1))])[0]
    schema = pa.schema({"cells": pa.list_(pa.float16(), sample.size)})
    facts = {"fingerprint": store.facts["fingerprint"], "shape": sample.shape}
    # A chunk is held in memory until it is written. 2**27 values in fp16 take 256 MiB.
    chunk_size = max(_BATCH_SIZE, min(4096, 2**27 // sample.size))
    encode = encode if device == "cpu" else in_half_precision(encode, device)

    def decode(number: int) -> Image.Image:
        """A broken image, which no example uses, keeps its row as a blank."""
        return store.decoded(number) if store.image(number) else Image.new("RGB", (1, 1))

    with (
        table_writer(path, "features", schema, **facts) as writer,
        ThreadPoolExecutor(torch.get_num_threads()) as pool,  # Or a GPU would wait for Pillow.
    ):
        for chunk in _split_range(range(store.image_count), chunk_size):
            features = []
            for batch in _split_range(chunk, _BATCH_SIZE):
                watchdog.feed()
                report(batch.start, store.image_count)
                features.append(encode(list(pool.map(decode, batch))))
            flat = np.concatenate(features).reshape(len(chunk), -1)
            writer.write_batch(pa.record_batch([matrix_column(flat)], schema=schema))


def _split_range(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
