"""Generated pictures of two coloured shapes, with captions, questions and more.

Every possible scene belongs to one split, in all these sources alike. So a held-out scene is
seen in no training, not even drawn at another offset.
"""

import io
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from PIL import Image, ImageDraw

from maskmill.data.sources.base import Example, ReadImage, Reading, Source
from maskmill.data.sources.scene_language import COLOURS, CORNERS, SHAPES, SIZES
from maskmill.errors import InputError
from maskmill.masking.draws import Draws, permutation

CELL = 16
SPLITS = ("train", "dev", "test")
_HELD_OUT = 2000
T = TypeVar("T")


@dataclass(frozen=True)
class Thing:
    corner: int
    size: str
    colour: str
    shape: str

    def __str__(self) -> str:
        return f"{self.size} {self.colour} {self.shape}"


@dataclass(frozen=True)
class Scene:
    number: int
    things: tuple[Thing, ...]

    def picker(self, purpose: str) -> Iterator[float]:
        return iter(Draws.keyed(0, 0, [self.number]).uniform(purpose, 32)[0].tolist())

    @property
    def picture(self) -> str:
        return f"scene-{self.number}.png"


def _pick(options: tuple[T, ...] | list[T], draws: Iterator[float]) -> T:
    return options[int(next(draws) * len(options))]


@cache
def _all_scenes() -> list[Scene]:
    looks = list(itertools.product(SIZES, COLOURS, SHAPES))
    pairs = [
        (Thing(here, *first), Thing(there, *second))
        for here, there in itertools.combinations(range(len(CORNERS)), 2)
        for first, second in itertools.product(looks, looks)
        if first[1] != second[1]
    ]
    return [Scene(n, pairs[n]) for n in permutation(len(pairs), 0, 0, "scenes").tolist()]


def scenes_of(split: str, count: int) -> list[Scene]:
    every = _all_scenes()
    pools = {"test": every[:_HELD_OUT], "dev": every[_HELD_OUT : 2 * _HELD_OUT]}
    pool = pools.get(split, every[2 * _HELD_OUT :])
    if count > len(pool):
        raise InputError(f"sizes.{split} is {count}, but there are {len(pool)} such scenes.")
    return pool[:count]


def _paint(scene: Scene, purpose: str = "offsets") -> Image.Image:
    image = Image.new("RGB", (2 * CELL, 2 * CELL), (128, 128, 128))
    pen, draws = ImageDraw.Draw(image), scene.picker(purpose)
    for thing in scene.things:
        reach, colour = 4 if thing.size == "small" else 7, COLOURS[thing.colour]
        x = thing.corner % 2 * CELL + _pick((7, 8), draws)
        y = thing.corner // 2 * CELL + _pick((7, 8), draws)
        left, top, right, bottom = x - reach, y - reach, x + reach, y + reach
        if thing.shape == "square":
            pen.rectangle((left, top, right, bottom), colour)
        elif thing.shape == "triangle":
            pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
        elif thing.shape == "ring":
            pen.ellipse((left, top, right, bottom), outline=colour, width=2)
        else:
            pen.rectangle((left, y - 1, right, y + 1), colour)
            pen.rectangle((x - 1, top, x + 1, bottom), colour)
    return image


def draw(scene: Scene) -> bytes:
    encoded = io.BytesIO()
    _paint(scene).save(encoded, "PNG")
    return encoded.getvalue()


def film(scene: Scene) -> bytes:
    """An MP4 in which the shapes tremble. Each is alone for a quarter of it."""
    from maskmill.data.images.video import encode

    shown = [scene.things[:1]] * 4 + [scene.things] * 8 + [scene.things[1:]] * 4
    return encode([_paint(Scene(scene.number, s), f"frame {n}") for n, s in enumerate(shown)])


def _images(_: Reading) -> ReadImage:
    scenes = {scene.picture: scene for scene in _all_scenes()}
    return lambda name: draw(scenes[name])


def _films(_: Reading) -> ReadImage:
    scenes = {f"{scene.number}.mp4": scene for scene in _all_scenes()}
    return lambda name: film(scenes[name])


def _relation(one: Thing, other: Thing) -> str:
    if one.corner // 2 == other.corner // 2:
        return "beside"
    manner = "directly" if one.corner % 2 == other.corner % 2 else "diagonally"
    return f"{manner} {'above' if one.corner < other.corner else 'below'}"


def describe(scene: Scene) -> list[str]:
    draws, captions = scene.picker("captions"), []
    for template in (
        "A {a} sits {relation} a {b}.",
        "A {a.colour} {a.shape} floats {relation} a {b.colour} {b.shape}.",
        "There is a {a} and a {b}.",
        "A {a.colour} {a.shape} in the {here} corner and a {b.colour} {b.shape}.",
        "{a.colour} {a.shape} {here}, {b.colour} {b.shape} {there}.",
    ):
        a, b = _pick((scene.things, scene.things[::-1]), draws)
        where = {"here": CORNERS[a.corner], "there": CORNERS[b.corner]}
        captions.append(template.format(a=a, b=b, relation=_relation(a, b), **where))
    return captions


def _captions(reading: Reading) -> Iterator[Example]:
    for split in SPLITS:
        for scene in scenes_of(split, reading.sizes[split]):
            for n, caption in enumerate(describe(scene)):
                yield Example(f"{scene.number}#{n}", split, caption, (scene.picture,))


def _questions(reading: Reading) -> Iterator[Example]:
    for split in SPLITS:
        for scene in scenes_of(split, reading.sizes[split]):
            a, b = _pick((scene.things, scene.things[::-1]), scene.picker("questions"))
            asked = {
                f"What colour is the {CORNERS[a.corner]} object?": a.colour,
                f"Where is the {b.colour} {b.shape}?": CORNERS[b.corner],
                f"What shape is the {a.colour} object?": a.shape,
            }
            for n, (question, answer) in enumerate(asked.items()):
                name = f"{scene.number}#{n}"
                yield Example(name, split, question, (scene.picture,), (answer,), answer)


def _statements(reading: Reading) -> Iterator[Example]:
    """Each sentence comes with one pair that makes it true and one that makes it false.

    The text alone therefore says nothing about the label.
    """
    for split in SPLITS:
        pool = scenes_of(split, reading.sizes[split])
        having: dict[tuple[str, str], list[Scene]] = {}
        for scene in pool:
            for thing in scene.things:
                having.setdefault((thing.colour, thing.shape), []).append(scene)
        lacking = {
            look: [s for s in pool if look not in [(t.colour, t.shape) for t in s.things]]
            for look in having
        }
        for scene in pool:
            draws = scene.picker("statements")
            thing = _pick(scene.things, draws)
            look = (thing.colour, thing.shape)
            if not lacking[look]:
                continue
            without = _pick(lacking[look], draws)
            if _pick((True, False), draws):
                opening, other = "Both pictures show", _pick(having[look], draws)
            else:
                opening, other = "One of the pictures contains", _pick(lacking[look], draws)
            text = f"{opening} a {thing.colour} {thing.shape}."
            for label, deciding in ((1, scene), (0, without)):
                pair = (deciding.picture, other.picture)[:: _pick((1, -1), draws)]
                group = str(scene.number)
                yield Example(f"{group}#{label}", split, text, pair, label=label, group=group)


def _swapped(split: str) -> Iterator[tuple[Scene, Scene]]:
    """Two scenes of one split whose objects have traded colours, or shapes."""
    pool = {scene.things: scene for scene in scenes_of(split, _HELD_OUT)}
    for (a, b), scene in pool.items():
        for trait in ("colour", "shape") if a.shape != b.shape else ():
            traded = (
                replace(a, **{trait: getattr(b, trait)}),
                replace(b, **{trait: getattr(a, trait)}),
            )
            if traded in pool and scene.number < pool[traded].number:
                yield scene, pool[traded]


def _contrasts(reading: Reading) -> Iterator[Example]:
    """As in Winoground, a case's two captions have the same words."""
    for split, count in reading.sizes.items():
        if count > len(cases := list(_swapped(split))):
            raise InputError(f"sizes.{split} is {count}, but there are {len(cases)} such cases.")
        for number, case in enumerate(cases[:count]):
            for own, (scene, other) in enumerate((case, case[::-1])):
                text = "There is a {} and a {}.".format(*scene.things)
                pictures = scene.picture, other.picture
                yield Example(
                    f"{split}-{number}#{own}", split, text, pictures, group=f"{split}-{number}"
                )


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
CLIPS = _held_out("clips", _clips, _films)
