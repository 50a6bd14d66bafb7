"""Building any family's model, and giving a user's plain module what `Model` has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.errors import InputError
from maskmill.models.api import Embeds, Family, Fuses, Heads, Images, Setup, Texts
from maskmill.models.base import Model, Stored, TaskSetup, ranking_head
from maskmill.models.families import load_family
from maskmill.models.packing import PackedImages, PackedTexts, Pairs, cell_positions, pad_packed
from maskmill.plugins import Plugin, resolve
from maskmill.settings import ImageSettings, TextSettings, from_plain, plain
from maskmill.tensors import initialise

_HEAD_STD = 0.02


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw the first weights of modules that are made here from `seed`, on every rank alike."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class Blueprint:
    """A `Setup` as a weights file holds it."""

    family: str
    settings: dict[str, Any]
    vocabulary: int
    patch_width: int
    text: TextSettings
    images: ImageSettings
    heads: Heads
    objectives: tuple[str, ...]


class Adapter(Model):
    """A user's module, which takes padded tensors, under our heads."""

    def __init__(self, module: nn.Module, family: Family, blueprint: Blueprint) -> None:
        fuses = "fuse" in family.abilities
        width = getattr(module, "width", None) if fuses else 0
        if not isinstance(width, int):
            raise InputError(
                f"{blueprint.family}: its model has no `width`. In __init__, set self.width to the "
                "size of the states that `fuse` returns."
            )
        form = family.image_form
        super().__init__(
            blueprint.heads, blueprint.text, blueprint.images, width, blueprint.patch_width, form
        )
        self.module, self.blueprint, self._family = module, blueprint, family
        if fuses:
            self.add_heads(blueprint.vocabulary)

    def initialise_heads(self, seed: int) -> "Adapter":
        heads = {name: child for name, child in self.named_children() if child is not self.module}
        initialise(nn.ModuleDict(heads), _HEAD_STD, seed)
        return self

    def _checked(self, method: str, found: object, shape: tuple[int | None, ...]) -> Tensor:
        """`shape` has None where any size will do."""
        fits = (
            isinstance(found, Tensor)
            and found.ndim == len(shape)
            and all(size in (None, actual) for size, actual in zip(shape, found.shape, strict=True))
        )
        if not fits:
            given = tuple(found.shape) if isinstance(found, Tensor) else type(found).__name__
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(
                f"{self.blueprint.family}: `{method}` returned {given}. For this batch it must "
                f"return a tensor of shape ({wanted})."
            )
        return cast(Tensor, found)

    def text_tokens(self, texts: PackedTexts) -> Tensor:
        return texts.ids

    def image_tokens(self, images: PackedImages) -> Tensor:
        """Each patch's values and then its position. The row of the class token is a blank."""
        values = Images(images.patches, images.cells, images.cells).floats()
        grids = [torch.from_numpy(cell_positions(*grid)) for grid in images.grids]
        positions = torch.cat([torch.zeros(0, 2), *grids]).to(values.device)[images.cells]
        return F.pad(torch.cat([values, positions], dim=1), (0, 0, 1, 0))

    def fuse(self, text: Tensor, image: Tensor, pairs: Pairs, read: Tensor | None) -> Tensor:
        sources = pad_packed(pairs.sources[:, None], pairs.slots, pairs.occupied)[:, :, 0]
        (count, columns), tokens = sources.shape, pairs.text_width
        text_mask, image_mask = pairs.occupied[:, :tokens], pairs.occupied[:, tokens + 1 :]
        patches = image[(sources[:, tokens + 1 :] - len(text)).clamp(min=0)]
        texts = Texts(text[sources[:, :tokens]] * text_mask, text_mask)
        images = Images(patches[:, :, :-2], image_mask, patches[:, :, -2:])
        length = columns - 1 if "patch_states" in self._family.abilities else tokens
        found = cast(Fuses, self.module).fuse(texts, images)
        states = self._checked("fuse", found, (count, length, self.width))
        # The slots of the class token, and of patches that have no state, get zeros.
        blank = states.new_zeros(count, columns - length, self.width)
        padded = torch.cat([states[:, :tokens], blank, states[:, tokens:]], dim=1)
        slots = pairs.slots if read is None else pairs.slots.index_select(0, read)
        return padded.flatten(0, 1).index_select(0, slots)

    def embed_texts(self, texts: Texts) -> Tensor:
        found = cast(Embeds, self.module).embed_texts(texts)
        return F.normalize(self._checked("embed_texts", found, (len(texts.ids), None)).float())

    def embed_images(self, images: Images) -> Tensor:
        found = cast(Embeds, self.module).embed_images(images)
        return F.normalize(self._checked("embed_images", found, (len(images.mask), None)).float())

    def attention(self, texts: Texts, images: Images) -> Tensor:
        if not callable(method := getattr(self.module, "attention", None)) or isinstance(
            method, nn.Module
        ):
            return super().attention(texts, images)
        return self._checked("attention", method(texts, images), tuple(texts.ids.shape))

    def stored(self) -> Stored:
        # A module may tie weights, and safetensors refuses tensors that share memory.
        state = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        return Stored(self._family.weights_format, self.blueprint, state)

    def for_task(self, task: TaskSetup) -> "Adapter":
        """Return the same module, not a copy, under the task's new heads."""
        if task.heads is None:
            return self
        model = Adapter(self.module, self._family, replace(self.blueprint, heads=task.heads))
        ours = self.state_dict()
        kept = {name: tensor for name, tensor in ours.items() if name.startswith("pooler.")}
        model.initialise_heads(task.seed)
        model.load_state_dict(kept | ranking_head(ours), strict=False)
        return model


def build_model(source: str | Plugin, setup: Setup) -> Model:
    """Build a new model of the family with this name, or of this user's family."""
    family = load_family(source)
    build = family.build
    if isinstance(build, str):
        module, _, name = build.partition(":")
        is_beside = isinstance(source, Plugin) and module == source.name.partition(":")[0]
        found = cast(Plugin, source).load(name) if is_beside else resolve(build)
        build = cast(Callable[..., nn.Module], found)
    with seeded(setup.seed):
        built = build(setup)
    if isinstance(built, Model):
        return built
    if not isinstance(built, nn.Module):
        raise InputError(f"{source}: `build` gave a {type(built).__name__}. Return an nn.Module.")
    blueprint = Blueprint(
        str(source),
        plain(setup.settings),
        setup.vocabulary,
        setup.patch_width,
        setup.text,
        setup.images,
        setup.heads,
        setup.objectives,
    )
    return Adapter(built, family, blueprint).initialise_heads(setup.seed)


def restore(stored: dict[str, Any], plugin: Plugin) -> Model:
    known = from_plain(Blueprint, stored)
    settings: object = from_plain(load_family(plugin).settings, known.settings)
    shape = (known.vocabulary, known.patch_width, known.text, known.images)
    return build_model(plugin, Setup(settings, *shape, known.heads, known.objectives))
