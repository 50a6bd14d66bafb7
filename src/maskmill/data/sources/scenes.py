"""These sources generate pictures of two coloured shapes, with captions, questions and more.

Every possible scene belongs to one split, the same in all these sources. So no training set has
a held-out scene, not even with its shapes shifted.
"""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from PIL import Image, ImageDraw

from maskmill.core.errors import InputError
from maskmill.data.sources.base import Example, ReadImage, Reading, Source
from maskmill.data.sources.scene_language import COLOURS, CORNERS, SHAPES, SIZES
from maskmill.masking.draws import Draws, permutation

QUADRANT_PIXELS = 16  # the side of a picture's quarter, which holds at most one shape
SPLITS = ("train", "dev", "test")
_SCENES_PER_HELD_OUT_SPLIT = 2000
T = TypeVar("T")


@dataclass(frozen=True)
class SceneObject:
    """One coloured shape in a scene."""

    corner: int  # an index into CORNERS
    size: str
    colour: str
    shape: str

    def __str__(self) -> str:
        return f"{self.size} {self.colour} {self.shape}"


@dataclass(frozen=True)
class Scene:
    """Two objects of different colours, in different corners."""

    number: int  # identifies the scene, and keys its random draws
    objects: tuple[SceneObject, ...]

    def draws(self, purpose: str) -> Iterator[float]:
        """Return 32 uniform draws on [0, 1) that depend only on the scene and on `purpose`."""
        return iter(Draws.keyed(0, 0, [self.number]).uniform(purpose, 32)[0].tolist())

    @property
    def picture(self) -> str:
        """Return the name of the scene's image."""
        return f"scene-{self.number}.png"


def _pick(options: tuple[T, ...] | list[T], draws: Iterator[float]) -> T:
    """Choose one of `options` uniformly, using up one draw."""
    return options[int(next(draws) * len(options))]


@cache
def _all_scenes() -> list[Scene]:
    """Return every possible scene, shuffled in a fixed order."""
    appearances = list(itertools.product(SIZES, COLOURS, SHAPES))
    pairs = []
    for first_corner, second_corner in itertools.combinations(range(len(CORNERS)), 2):
        first_objects = [SceneObject(first_corner, *appearance) for appearance in appearances]
        second_objects = [SceneObject(second_corner, *appearance) for appearance in appearances]
        for first, second in itertools.product(first_objects, second_objects):
            if first.colour != second.colour:
                pairs.append((first, second))
    order = permutation(len(pairs), 0, 0, "scenes").tolist()
    return [Scene(number, pairs[number]) for number in order]


def scenes_of(split: str, count: int) -> list[Scene]:
    """Return the first `count` scenes of a split."""
    scenes = _all_scenes()
    if split == "test":
        pool = scenes[:_SCENES_PER_HELD_OUT_SPLIT]
    elif split == "dev":
        pool = scenes[_SCENES_PER_HELD_OUT_SPLIT : 2 * _SCENES_PER_HELD_OUT_SPLIT]
    else:
        pool = scenes[2 * _SCENES_PER_HELD_OUT_SPLIT :]
    if count > len(pool):
        raise InputError(f"sizes.{split} is {count}, but there are {len(pool)} such scenes.")
    return pool[:count]


def _paint(scene: Scene, purpose: str = "offsets") -> Image.Image:
    """Paint a scene. `purpose` keys the draws that shift each object by up to one pixel."""
    image = Image.new("RGB", (2 * QUADRANT_PIXELS, 2 * QUADRANT_PIXELS), (128, 128, 128))
    pen = ImageDraw.Draw(image)
    draws = scene.draws(purpose)
    for obj in scene.objects:
        radius = 4 if obj.size == "small" else 7
        colour = COLOURS[obj.colour]
        x = obj.corner % 2 * QUADRANT_PIXELS + _pick((7, 8), draws)
        y = obj.corner // 2 * QUADRANT_PIXELS + _pick((7, 8), draws)
        left = x - radius
        top = y - radius
        right = x + radius
        bottom = y + radius
        if obj.shape == "square":
            pen.rectangle((left, top, right, bottom), colour)
        elif obj.shape == "triangle":
            pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
        elif obj.shape == "ring":
            pen.ellipse((left, top, right, bottom), outline=colour, width=2)
        else:
            pen.rectangle((left, y - 1, right, y + 1), colour)
            pen.rectangle((x - 1, top, x + 1, bottom), colour)
    return image


def render_png(scene: Scene) -> bytes:
    """Return the scene as a PNG of 32 x 32 pixels."""
    encoded = io.BytesIO()
    _paint(scene).save(encoded, "PNG")
    return encoded.getvalue()


def render_mp4(scene: Scene) -> bytes:
    """Return an MP4 of 16 frames in which the objects jitter. Each is alone for four frames."""
    from maskmill.data.images.video import encode

    objects_by_frame = [scene.objects[:1]] * 4 + [scene.objects] * 8 + [scene.objects[1:]] * 4
    frames = [
        _paint(Scene(scene.number, objects), f"frame {frame}")
        for frame, objects in enumerate(objects_by_frame)
    ]
    return encode(frames)


def _images(_: Reading) -> ReadImage:
    scenes = {scene.picture: scene for scene in _all_scenes()}
    return lambda name: render_png(scenes[name])


def _videos(_: Reading) -> ReadImage:
    scenes = {f"{scene.number}.mp4": scene for scene in _all_scenes()}
    return lambda name: render_mp4(scenes[name])


def _relation(one: SceneObject, other: SceneObject) -> str:
    """Return where `one` is relative to `other`, such as "diagonally above"."""
    if one.corner // 2 == other.corner // 2:
        return "beside"
    manner = "directly" if one.corner % 2 == other.corner % 2 else "diagonally"
    direction = "above" if one.corner < other.corner else "below"
    return f"{manner} {direction}"


def describe(scene: Scene) -> list[str]:
    """Return the scene's five captions. Each names the two objects in a random order."""
    draws = scene.draws("captions")
    captions = []
    for template in (
        "A {a} sits {relation} a {b}.",
        "A {a.colour} {a.shape} floats {relation} a {b.colour} {b.shape}.",
        "There is a {a} and a {b}.",
        "A {a.colour} {a.shape} in the {here} corner and a {b.colour} {b.shape}.",
        "{a.colour} {a.shape} {here}, {b.colour} {b.shape} {there}.",
    ):
        a, b = _pick((scene.objects, scene.objects[::-1]), draws)
        corners = {"here": CORNERS[a.corner], "there": CORNERS[b.corner]}
        captions.append(template.format(a=a, b=b, relation=_relation(a, b), **corners))
    return captions


def _captions(reading: Reading) -> Iterator[Example]:
    for split in SPLITS:
        for scene in scenes_of(split, reading.sizes[split]):
            for n, caption in enumerate(describe(scene)):
                yield Example(f"{scene.number}#{n}", split, caption, (scene.picture,))


def _questions(reading: Reading) -> Iterator[Example]:
    for split in SPLITS:
        for scene in scenes_of(split, reading.sizes[split]):
            a, b = _pick((scene.objects, scene.objects[::-1]), scene.draws("questions"))
            answer_of = {
                f"What colour is the {CORNERS[a.corner]} object?": a.colour,
                f"Where is the {b.colour} {b.shape}?": CORNERS[b.corner],
                f"What shape is the {a.colour} object?": a.shape,
            }
            for n, (question, answer) in enumerate(answer_of.items()):
                example_id = f"{scene.number}#{n}"
                pictures = (scene.picture,)
                yield Example(
                    example_id, split, question, pictures, answers=(answer,), consensus=answer
                )


def _colours_and_shapes(scene: Scene) -> list[tuple[str, str]]:
    return [(obj.colour, obj.shape) for obj in scene.objects]


def _statements(reading: Reading) -> Iterator[Example]:
    """Yield each sentence twice: with a pair of images that makes it true, and one that does not.

    The text alone therefore says nothing about the label.
    """
    for split in SPLITS:
        pool = scenes_of(split, reading.sizes[split])
        # A sentence is about a target, which is a (colour, shape).
        scenes_with: dict[tuple[str, str], list[Scene]] = {}
        for scene in pool:
            for target in _colours_and_shapes(scene):
                scenes_with.setdefault(target, []).append(scene)
        scenes_without = {
            target: [scene for scene in pool if target not in _colours_and_shapes(scene)]
            for target in scenes_with
        }
        for scene in pool:
            draws = scene.draws("statements")
            obj = _pick(scene.objects, draws)
            target = (obj.colour, obj.shape)
            if not scenes_without[target]:
                continue
            negative = _pick(scenes_without[target], draws)
            # Both pairs have `other`, which is chosen so that its partner decides the label.
            if _pick((True, False), draws):
                opening = "Both pictures show"
                other = _pick(scenes_with[target], draws)
            else:
                opening = "One of the pictures contains"
                other = _pick(scenes_without[target], draws)
            text = f"{opening} a {obj.colour} {obj.shape}."
            group = str(scene.number)
            for label, deciding in ((1, scene), (0, negative)):
                pair = (deciding.picture, other.picture)
                pictures = _pick((pair, pair[::-1]), draws)
                yield Example(f"{group}#{label}", split, text, pictures, label=label, group=group)


def _swapped_pairs(split: str) -> Iterator[tuple[Scene, Scene]]:
    """Yield the pairs of a split's scenes whose objects have swapped colours, or swapped shapes."""
    scene_of = {scene.objects: scene for scene in scenes_of(split, _SCENES_PER_HELD_OUT_SPLIT)}
    for (a, b), scene in scene_of.items():
        if a.shape == b.shape:
            continue
        colours_swapped = (replace(a, colour=b.colour), replace(b, colour=a.colour))
        shapes_swapped = (replace(a, shape=b.shape), replace(b, shape=a.shape))
        for swapped in (colours_swapped, shapes_swapped):
            if swapped in scene_of and scene.number < scene_of[swapped].number:
                yield scene, scene_of[swapped]


def _contrasts(reading: Reading) -> Iterator[Example]:
    """Yield cases of two scenes whose captions have the same words, as in Winoground."""
    for split, count in reading.sizes.items():
        cases = list(_swapped_pairs(split))
        if count > len(cases):
            raise InputError(f"sizes.{split} is {count}, but there are {len(cases)} such cases.")
        for number, case in enumerate(cases[:count]):
            group = f"{split}-{number}"
            for n, (scene, other) in enumerate((case, case[::-1])):
                text = "There is a {} and a {}.".format(*scene.objects)
                pictures = (scene.picture, other.picture)
                yield Example(f"{group}#{n}", split, text, pictures, group=group)


def _clips(reading: Reading) -> Iterator[Example]:
    for split, count in reading.sizes.items():
        for scene in scenes_of(split, count):
            yield Example(str(scene.number), split, describe(scene)[0], (f"{scene.number}.mp4",))


_generated = partial(
    Source, splits=SPLITS, sizes={"train": 4000, "dev": 100, "test": 100}, generated=True
)
CAPTIONS = _generated("captions", _captions, _images)
QUESTIONS = _generated("questions", _questions, _images)
PAIRS = _generated("statements", _statements, _images, pictures=2)
_held_out = partial(_generated, splits=SPLITS[1:], train_splits=(), sizes={"dev": 100, "test": 100})
CONTRASTS = _held_out("contrasts", _contrasts, _images, pictures=2)
CLIPS = _held_out("clips", _clips, _videos)
