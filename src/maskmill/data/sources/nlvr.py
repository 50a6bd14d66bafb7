"""Statements to judge: NLVR (Suhr et al., 2017) has one picture, NLVR2 (2019) a pair."""

from collections.abc import Iterator

from maskmill.data.sources.base import Archive, Example, File, Reading, Source, picture
from maskmill.errors import InputError
from maskmill.files import lines, parse_json, read_text


def _rows(text: str, where: str) -> Iterator[tuple[str, str, int]]:
    """(identifier, sentence, label) of each line."""
    for number, line in lines(text):
        row = parse_json(line, f"{where}, line {number}")
        label = str(row["label"]).lower()
        if label not in ("false", "true"):
            raise InputError(f"{where}, line {number}: the label {label!r} must be true or false.")
        yield row["identifier"], row["sentence"], int(label == "true")


def _read_pairs(reading: Reading) -> Iterator[Example]:
    for split in NLVR2.splits:
        photos, path = Archive(reading.paths[f"{split} images"]), reading.paths[split]
        for identifier, sentence, label in _rows(read_text(path), str(path)):
            part, image_set, pair, wording = identifier.split("-")
            both = tuple(picture(f"{part}-{image_set}-{pair}-img{n}.png", photos) for n in (0, 1))
            group = f"{part}-{image_set}-{wording}"
            yield Example(identifier, split, sentence, both, label=label, group=group)


def _read_single(reading: Reading) -> Iterator[Example]:
    files = Archive(reading.paths["release"])
    for split in (split for split in NLVR.splits if f"{split}.json" in files):
        name = f"{split}.json"
        for identifier, sentence, label in _rows(files.text(name), f"{files.path}: {name}"):
            # A row has up to six pictures, with its three boxes in every order. We take one.
            names = [f"{split}-{identifier}-{order}.png" for order in range(6)]
            shown = picture(next((n for n in names if n in files), names[0]), files)
            group = f"{split}-{identifier.split('-')[0]}"
            yield Example(identifier, split, sentence, (shown,), label=label, group=group)


_PARTS = ("train", "dev", "test1")
NLVR2 = Source(
    "statements",
    _read_pairs,
    _PARTS,
    files={part: File((f"{part}.json",)) for part in _PARTS}
    | {f"{part} images": File((f"{part}_img.zip", f"{part}_img")) for part in _PARTS},
    obtain="https://github.com/lil-lab/nlvr (nlvr2/data; the images are given out by a form)",
    pictures=2,
)
NLVR = Source(
    "statements",
    _read_single,
    splits=("train", "dev", "hidden", "test"),
    files={"release": File(("nlvr.zip", "nlvr1/nlvr.zip"))},
    obtain="https://github.com/lil-lab/nlvr (zip its nlvr folder)",
)
