"""Build the model of any family, and wrap a plain nn.Module so that it is a `Model`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, is_plugin, resolve
from maskmill.core.settings import ImageSettings, TextSettings, from_plain, plain
from maskmill.core.tensors import initialise
from maskmill.models.api import Embeds, Family, Fuses, Heads, Images, Setup, Texts
from maskmill.models.base import Model, Stored, TaskSetup, ranking_head
from maskmill.models.families import load_family

_HEAD_STD = 0.02


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator inside this block, and restore its state afterwards.

    Modules that are created in the block get the same initial weights on every rank.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class FamilyBlueprint:
    """The parts of a `Setup` that a weights file stores, so that a user's model can be rebuilt."""

    family: str  # as `module:name`
    settings: dict[str, Any]  # the family's settings dataclass, as plain values
    vocabulary: int
    patch_width: int
    text: TextSettings
    images: ImageSettings
    heads: Heads
    objectives: tuple[str, ...]


class Adapter(Model):
    """A plain module with maskmill's heads on top. It checks the shapes that the module returns."""

    def __init__(self, module: nn.Module, family: Family, blueprint: FamilyBlueprint) -> None:
        fuses = "fuse" in family.abilities
        has_patches = "encode_patches" in family.abilities
        width = getattr(module, "width", None) if fuses or has_patches else 0
        if not isinstance(width, int):
            raise InputError(
                f"{blueprint.family}: the model has no `width`. In __init__, set self.width to the "
                "size of the states that `fuse` or `encode_patches` returns."
            )
        super().__init__(
            blueprint.heads,
            blueprint.text,
            blueprint.images,
            width,
            blueprint.patch_width,
            family.image_form,
        )
        self.module = module
        self.blueprint = blueprint
        self._family = family
        if fuses:
            self.add_heads(blueprint.vocabulary)

    def initialise_heads(self, seed: int) -> "Adapter":
        """Draw the heads' initial weights from `seed`. The user's module keeps its weights."""
        heads = {name: child for name, child in self.named_children() if child is not self.module}
        initialise(nn.ModuleDict(heads), _HEAD_STD, seed)
        return self

    def _check_shape(self, method: str, returned: object, shape: tuple[int | None, ...]) -> Tensor:
        """Return the result of the user's `method`, or raise if it is not a tensor of `shape`.

        A None in `shape` accepts any size.
        """
        fits = (
            isinstance(returned, Tensor)
            and returned.ndim == len(shape)
            and all(
                size in (None, actual) for size, actual in zip(shape, returned.shape, strict=True)
            )
        )
        if not fits:
            described = (
                tuple(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
            )
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(
                f"{self.blueprint.family}: `{method}` returned {described}. For this batch it must "
                f"return a tensor of shape ({expected})."
            )
        return cast(Tensor, returned)

    def fuse(self, texts: Texts, images: Images) -> Tensor:
        pairs, length = texts.ids.shape
        if "patch_states" in self._family.abilities:
            length += images.mask.shape[1]
        returned = cast(Fuses, self.module).fuse(texts, images)
        return self._check_shape("fuse", returned, (pairs, length, self.width))

    def embed_texts(self, texts: Texts) -> Tensor:
        returned = cast(Embeds, self.module).embed_texts(texts)
        embeddings = self._check_shape("embed_texts", returned, (len(texts.ids), None))
        return F.normalize(embeddings.float())

    def embed_images(self, images: Images) -> Tensor:
        returned = cast(Embeds, self.module).embed_images(images)
        embeddings = self._check_shape("embed_images", returned, (len(images.mask), None))
        return F.normalize(embeddings.float())

    def encode_patches(self, texts: Texts, images: Images) -> Tensor:
        method = getattr(self.module, "encode_patches", None)
        if method is None:
            return super().encode_patches(texts, images)
        patches = images.mask.shape[1] or None
        shape = (len(images.values), patches, self.width)
        return self._check_shape("encode_patches", method(images), shape)

    def attention(self, texts: Texts, images: Images) -> Tensor:
        method = getattr(self.module, "attention", None)
        # A submodule that happens to be named `attention` is a layer, and not this method.
        if not callable(method) or isinstance(method, nn.Module):
            return super().attention(texts, images)
        return self._check_shape("attention", method(texts, images), tuple(texts.ids.shape))

    def stored(self) -> Stored:
        # A module may tie weights, and safetensors refuses tensors that share memory.
        state = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        return Stored(self._family.weights_format, self.blueprint, state)

    def for_task(self, task: TaskSetup) -> "Adapter":
        """Return the same module, not a copy, under the task's new heads."""
        if task.heads is None:
            return self
        model = Adapter(self.module, self._family, replace(self.blueprint, heads=task.heads))
        pretrained = self.state_dict()
        pooler = {name: tensor for name, tensor in pretrained.items() if name.startswith("pooler.")}
        model.initialise_heads(task.seed)
        model.load_state_dict(pooler | ranking_head(pretrained), strict=False)
        return model


def build_model(source: str | Plugin, setup: Setup) -> Model:
    """Build a new model. `source` is the name of a built-in family, or a user's family."""
    family = load_family(source)
    build = family.build
    if isinstance(build, str):
        module, _, name = build.partition(":")
        if isinstance(source, Plugin) and module == source.name.partition(":")[0]:
            # The function is in the same module as the user's Family.
            function = source.load(name)
        else:
            function = resolve(build)
        build = cast(Callable[..., nn.Module], function)
    with seeded(setup.seed):
        built = build(setup)
    if isinstance(built, Model):
        return built
    if not isinstance(built, nn.Module):
        raise InputError(
            f"{source}: `build` returned a {type(built).__name__}. Return an nn.Module."
        )
    blueprint = FamilyBlueprint(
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


def for_training(
    model: Model, family: Family, examples: int, batch_size: int, finetuning: bool = False
) -> Model:
    """Return the model with any state that its family adds in training, such as a momentum copy."""
    if not family.in_training:
        return model
    wrap = cast(Callable[..., Model], resolve(family.in_training))
    return wrap(model, examples, batch_size, finetuning)


def restore(stored: dict[str, Any], plugin: Plugin | None) -> Model:
    """Rebuild a model from the blueprint in a weights file. The caller loads the weights."""
    blueprint = from_plain(FamilyBlueprint, stored)
    if is_plugin(blueprint.family) and not plugin:
        raise InputError(f"This model needs the code of {blueprint.family}. Use `maskmill.load`.")
    source = plugin or blueprint.family
    settings: object = from_plain(load_family(source).settings, blueprint.settings)
    setup = Setup(
        settings,
        blueprint.vocabulary,
        blueprint.patch_width,
        blueprint.text,
        blueprint.images,
        blueprint.heads,
        blueprint.objectives,
    )
    return build_model(source, setup)
