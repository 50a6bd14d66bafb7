"""A frozen timm network whose feature grid stands in for an image's patches."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional as F

from maskmill.data import hub
from maskmill.data.arrow import matrix_column, table_writer
from maskmill.data.images import decode
from maskmill.data.store import Store
from maskmill.errors import InputError
from maskmill.settings import BackboneSettings


class Backbone:
    def __init__(self, settings: BackboneSettings, models: Path | None = None) -> None:
        import timm

        folder = hub.network_folder(settings.name, models)
        self.settings = settings
        try:
            self._network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        except (KeyError, RuntimeError) as error:
            raise InputError(
                f"images.backbone.name: timm cannot load {settings.name} ({error}). "
                "Name a timm model, such as timm/resnet18.a1_in1k."
            ) from None
        if not hasattr(self._network, "feature_info") or hasattr(self._network, "patch_embed"):
            raise InputError(
                f"images.backbone.name: {settings.name} is not convolutional, so it gives no "
                "feature grid. Name one such as timm/resnet18.a1_in1k."
            )
        self.width: int = self._network.num_features

    @torch.inference_mode()
    def features(self, images: Sequence[Image.Image]) -> NDArray[np.float16]:
        """(images, grid, grid, width): each image squashed to a square, each cell standardised."""
        side, known = self.settings.size, self._network.pretrained_cfg
        pixels = np.stack(
            [np.asarray(i.resize((side, side), Image.Resampling.BICUBIC)) for i in images]
        )
        scaled = ((pixels / 255 - known["mean"]) / known["std"]).astype(np.float32)
        maps = self._network.forward_features(torch.from_numpy(scaled).permute(0, 3, 1, 2))
        cells = F.adaptive_avg_pool2d(maps, self.settings.grid).permute(0, 2, 3, 1)
        return F.layer_norm(cells, (self.width,)).half().numpy()


def write_features(
    path: Path, store: Store, encode: Callable[[Sequence[Image.Image]], NDArray[np.float16]]
) -> None:
    one = encode([Image.new("RGB", (1, 1))])[0]
    schema = pa.schema({"cells": pa.list_(pa.float16(), one.size)})
    facts = {"fingerprint": store.facts["fingerprint"], "shape": one.shape}
    with table_writer(path, "features", schema, **facts) as writer:
        for chunk in _pieces(range(store.image_count), max(32, min(4096, 2**27 // one.size))):
            cells = [encode(_images(store, rows)) for rows in _pieces(chunk, 32)]
            flat = np.concatenate(cells).reshape(len(chunk), -1)
            writer.write_batch(pa.record_batch([matrix_column(flat)], schema=schema))


def _images(store: Store, numbers: range) -> list[Image.Image]:
    """A broken image keeps its number, and no example uses it."""
    contents = map(store.image, numbers)
    return [decode(content) if content else Image.new("RGB", (1, 1)) for content in contents]


def _pieces(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
