"""From a store's parts to its splits, its list of rejects and `store.json`."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from maskmill.data.store import parts
from maskmill.data.store.accounts import BROKEN, SHARED, Tolerance
from maskmill.data.store.arrow import MappedTable, Matrix
from maskmill.data.store.index import UNSPLIT, Index
from maskmill.data.store.parts import Preparing
from maskmill.data.store.reading import (
    REJECTED_FILE,
    ROW_TYPE,
    part_path,
    rows_path,
)
from maskmill.data.store.splitting import split_images
from maskmill.data.text.tokenizer import TOKENIZER_FILE
from maskmill.errors import InputError
from maskmill.files import atomic, write_text


class _Finisher:
    def __init__(self, job: Preparing, index: Index) -> None:
        self.job, self.index, self.source = job, index, job.source
        self.digest, self.skipped = hashlib.sha256(), Counter[str]()
        self.where = ", ".join(map(str, job.reading.paths.values())) or job.folder
        count, self.tokens = index.image_count, np.zeros(2, int)  # unknown ones, and all
        self.broken, self.image_bytes = np.zeros(count, bool), 0
        self.file_hashes, self.pixel_hashes = np.zeros(count, np.uint64), np.zeros(count, np.uint64)
        self._open_part = functools.lru_cache(8)(
            lambda number: MappedTable(part_path(job.folder, "images", number), "store").table
        )
        for start in range(0, count, parts.IMAGES_PER_PART):
            table, here = self._image_part(start), slice(start, start + parts.IMAGES_PER_PART)
            self.broken[here] = pc.not_equal(table["problem"], "").to_numpy()
            self.file_hashes[here] = table["file_hash"].to_numpy()
            self.pixel_hashes[here] = table["pixel_hash"].to_numpy()
            self.image_bytes += pc.sum(table["size"]).as_py()

    def _image_part(self, image: int) -> Any:
        return self._open_part(image // parts.IMAGES_PER_PART)

    def image_cell(self, image: int, column: str) -> str:
        return self._image_part(image)[column][image % parts.IMAGES_PER_PART].as_py()

    def texts(self) -> Iterator[tuple[int, MappedTable, NDArray[np.int8], NDArray[np.int32]]]:
        """Of each part: its first row, its file, and its texts' splits and images."""
        for number, start in enumerate(range(0, self.index.text_count, parts.TEXTS_PER_PART)):
            file = MappedTable(part_path(self.job.folder, "texts", number), "store")
            images = Matrix([file], "images").chunks[0][:, : self.source.pictures]
            yield start, file, file.table["split"].to_numpy(), images

    def _forget(self, images: NDArray[np.integer]) -> None:
        """The parts with these images go, so that they are looked at again next time."""
        for number in np.unique(images // parts.IMAGES_PER_PART).tolist():
            part_path(self.job.folder, "images", number).unlink()

    def _refuse(self, images: NDArray[np.integer], told: str) -> InputError:
        first = int(images[0])
        name, problem = (self.image_cell(first, column) for column in ("name", "problem"))
        self._forget(images)
        return InputError(
            f"{self.index.place_of(first)}: {told.format(name=name, problem=problem)}"
        )

    def survey(self) -> tuple[NDArray[np.int8] | None, NDArray[np.bool_]]:
        """Each image's split, if the data names none, and which images are held out."""
        held_out = [self.source.splits.index(split) for split in self.source.held_out_splits]
        used, held = np.zeros_like(self.broken), np.zeros_like(self.broken)
        pairs, unsplit = [], False
        for _, _, splits, images in self.texts():
            held[images[np.isin(splits, held_out)]] = True
            sound = images[~self.broken[images].any(axis=1)]
            used[sound] = True
            unsplit |= bool((splits == UNSPLIT).any())
            pairs += [sound] if unsplit and self.source.pictures == 2 else []
        if len(lost := np.flatnonzero(held & self.broken)):
            others = f" So it is with {len(lost) - 1} more." if len(lost) > 1 else ""
            raise self._refuse(
                lost,
                f"{{name}} is an evaluation image, and {{problem}}.{others} Scores on part of a "
                "split would not be comparable, so restore it.",
            )
        if self.broken.any() and not used.any():
            told = "{name} cannot be used: {problem}. No text has a sound image. Check `images`."
            raise self._refuse(np.flatnonzero(self.broken), told)
        if not used.any():
            raise InputError(f"{self.where}: no usable example. Check that it is the right data.")
        if not unsplit:
            return None, held
        linked = np.concatenate(pairs) if pairs else None
        assigned = split_images(self.file_hashes, used, linked, self.job.reading.sizes, self.where)
        return assigned, used & np.isin(assigned, held_out)

    def write_rows(self, rejects: IO[str]) -> dict[str, Any]:
        source, (assigned, held) = self.source, self.survey()
        training = [source.splits.index(split) for split in source.train_splits]
        # A published training split stays as it is, so that its scores are comparable.
        shared = np.isin(self.pixel_hashes, self.pixel_hashes[held])
        shared &= source.own and source.kind == "captions"
        counts = dict.fromkeys(source.splits, 0)
        seen = np.zeros((len(source.splits), len(held)), bool)
        with ExitStack() as stack:
            paths = [stack.enter_context(atomic(rows_path(self.job.folder, s))) for s in counts]
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for start, part, splits, images in self.texts():
                splits = splits if assigned is None else assigned[images[:, 0]]
                broken = np.asarray(self.broken[images].any(axis=1))
                leaked = shared[images[:, 0]] & np.isin(splits, training) & ~broken
                self.skipped.update({BROKEN: int(broken.sum()), SHARED: int(leaked.sum())})
                self._list_texts(rejects, start, images, broken, leaked)
                ids = (Matrix([part], name).chunks[0] for name in ("token_ids", "word_ids"))
                self.tokens += self.job.tokenizer.count_unknown(*ids)
                matrix = np.column_stack([start + np.arange(len(images)), images]).astype(ROW_TYPE)
                self.digest.update(part.facts["digest"].encode())
                for number, split in enumerate(source.splits):
                    kept = matrix[(splits == number) & ~broken & ~leaked]
                    files[number].write(kept.tobytes())
                    self.digest.update(split.encode() + kept.tobytes())
                    counts[split] += len(kept)
                    seen[number, kept[:, 1:]] = True
        self.digest.update(self.file_hashes.tobytes())
        return {
            "texts": counts,
            "images": int(seen.any(axis=0).sum()),
            "images_by_split": dict(zip(source.splits, seen.sum(axis=1).tolist(), strict=True)),
            "training_images": int(seen[training].any(axis=0).sum()),
            "training_texts": sum(counts[split] for split in source.train_splits),
        }

    def _list_texts(
        self, rejects: IO[str], start: int, images: NDArray, broken: NDArray, leaked: NDArray
    ) -> None:
        for row in np.flatnonzero(broken | leaked).tolist():
            place = self.index.place_of_text(start + row)
            if leaked[row]:
                _list(rejects, SHARED, place)
                continue
            image = next(int(image) for image in images[row] if self.broken[image])
            _list(
                rejects,
                BROKEN,
                place,
                **{c: self.image_cell(image, c) for c in ("name", "problem")},
            )

    def list_unread(self, rejects: IO[str]) -> None:
        for reason, where in self.index.rejected():
            self.skipped[reason] += 1
            _list(rejects, reason, where)

    def require(self, tolerance: Tolerance, used: int) -> float:
        """Stop at too many rejects or unknown tokens. Return the share of the latter."""
        if problem := tolerance.rejects_problem(self.skipped, used, self.source.own):
            self._forget(np.flatnonzero(self.broken))
            raise InputError(f"{self.where}: {problem} See {self.job.folder / REJECTED_FILE}.")
        if problem := tolerance.unknown_problem(share := self.tokens[0] / max(1, self.tokens[1])):
            raise InputError(f"{self.where}: {problem}")
        return round(float(share), 6)


def _list(rejects: IO[str], reason: str, place: str, **more: str) -> None:
    print(json.dumps({"reason": reason, "place": place} | more, ensure_ascii=False), file=rejects)


def _without_folders(text: str, job: Preparing) -> str:
    """A store's facts go into reports and records, which name no folder of the user's."""
    for path in job.reading.paths.values():
        text = text.replace(f"{path.parent}/", "") if path.is_absolute() else text
    return text


def finish(job: Preparing, index: Index, tolerance: Tolerance) -> dict[str, Any]:
    """Write all but the parts and `store.json`, and return the facts for that file."""
    finisher = _Finisher(job, index)
    with atomic(job.folder / REJECTED_FILE) as partial, partial.open("w", encoding="utf-8") as file:
        counts = finisher.write_rows(file)
        finisher.list_unread(file)
    unknown = finisher.require(tolerance, sum(counts["texts"].values()))
    write_text(job.folder / TOKENIZER_FILE, job.tokenizer.definition)
    layout = {
        "texts": index.text_count,
        "images": index.image_count,
        "texts_per_part": parts.TEXTS_PER_PART,
        "images_per_part": parts.IMAGES_PER_PART,
        "pictures": job.source.pictures,
        "image_bytes": finisher.image_bytes,
    }
    measured = {
        "fingerprint": finisher.digest.hexdigest(),
        "skipped": dict(+finisher.skipped),
        "broken_images": int(finisher.broken.sum()),
        "records": index.text_count + sum(1 for _ in index.rejected()),
        "unknown_share": unknown,
        "warnings": [_without_folders(text, job) for text in index.warnings()],
    }
    return counts | measured | {"kind": job.source.kind, "layout": layout}
