"""Finishing a store: turning its parts into splits, a list of rejects and summary facts."""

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
from maskmill.data.store.parts import PrepareJob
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
    """Reads a store's parts, decides which examples each split keeps, and counts the rest."""

    def __init__(self, job: PrepareJob, index: Index) -> None:
        self.job = job
        self.index = index
        self.source = job.source
        self.digest = hashlib.sha256()  # becomes the store's fingerprint
        self.skipped = Counter[str]()  # records left out, by reason
        self.where = ", ".join(map(str, job.reading.paths.values())) or job.folder
        self.tokens = np.zeros(2, int)  # the number of [UNK] tokens, and of all tokens
        count = index.image_count
        self.broken = np.zeros(count, bool)
        self.image_bytes = 0
        self.file_hashes = np.zeros(count, np.uint64)
        self.pixel_hashes = np.zeros(count, np.uint64)
        self._open_part = functools.lru_cache(8)(
            lambda number: MappedTable(part_path(job.folder, "images", number), "store").table
        )
        for start in range(0, count, parts.IMAGES_PER_PART):
            table = self._image_part(start)
            in_part = slice(start, start + parts.IMAGES_PER_PART)
            self.broken[in_part] = pc.not_equal(table["problem"], "").to_numpy()
            self.file_hashes[in_part] = table["file_hash"].to_numpy()
            self.pixel_hashes[in_part] = table["pixel_hash"].to_numpy()
            self.image_bytes += pc.sum(table["size"]).as_py()

    def _image_part(self, image: int) -> Any:
        """Return the table of the part that holds image number `image`."""
        return self._open_part(image // parts.IMAGES_PER_PART)

    def image_value(self, image: int, column: str) -> str:
        return self._image_part(image)[column][image % parts.IMAGES_PER_PART].as_py()

    def texts(self) -> Iterator[tuple[int, MappedTable, NDArray[np.int8], NDArray[np.int32]]]:
        """Yield each text part's first row, file, split numbers and image numbers.

        The split numbers have the shape (texts,), and the image numbers (texts, pictures).
        """
        for number, start in enumerate(range(0, self.index.text_count, parts.TEXTS_PER_PART)):
            file = MappedTable(part_path(self.job.folder, "texts", number), "store")
            images = Matrix([file], "images").chunks[0][:, : self.source.pictures]
            yield start, file, file.table["split"].to_numpy(), images

    def _delete_image_parts(self, images: NDArray[np.integer]) -> None:
        """Delete the parts that hold these images, so that the next build reads them again."""
        for number in np.unique(images // parts.IMAGES_PER_PART).tolist():
            part_path(self.job.folder, "images", number).unlink()

    def _image_error(self, images: NDArray[np.integer], template: str) -> InputError:
        """Delete the parts of these broken images, and return an error about the first.

        `template` is the message, with {name} and {problem} to be filled in.
        """
        first = int(images[0])
        name = self.image_value(first, "name")
        problem = self.image_value(first, "problem")
        self._delete_image_parts(images)
        message = template.format(name=name, problem=problem)
        return InputError(f"{self.index.place_of(first)}: {message}")

    def survey(self) -> tuple[NDArray[np.int8] | None, NDArray[np.bool_]]:
        """Refuse broken evaluation images, and split the images if the data names no splits.

        Return each image's split number (None if the data names its own splits), and a mask of the
        images that are held out.
        """
        held_out_splits = [self.source.splits.index(split) for split in self.source.held_out_splits]
        used = np.zeros_like(self.broken)
        is_held_out = np.zeros_like(self.broken)
        pairs = []
        is_unsplit = False
        for _, _, splits, images in self.texts():
            is_held_out[images[np.isin(splits, held_out_splits)]] = True
            usable = images[~self.broken[images].any(axis=1)]
            used[usable] = True
            is_unsplit |= bool((splits == UNSPLIT).any())
            if is_unsplit and self.source.pictures == 2:
                pairs.append(usable)
        lost = np.flatnonzero(is_held_out & self.broken)
        if len(lost):
            others = f" {len(lost) - 1} more cannot be used either." if len(lost) > 1 else ""
            raise self._image_error(
                lost,
                f"{{name}} is an evaluation image, and {{problem}}.{others} Scores on part of a "
                "split would not be comparable, so restore it.",
            )
        if self.broken.any() and not used.any():
            template = (
                "{name} cannot be used: {problem}. No text has a usable image. Check `images`."
            )
            raise self._image_error(np.flatnonzero(self.broken), template)
        if not used.any():
            raise InputError(f"{self.where}: no usable example. Check that it is the right data.")
        if not is_unsplit:
            return None, is_held_out
        linked = np.concatenate(pairs) if pairs else None
        assigned = split_images(self.file_hashes, used, linked, self.job.reading.sizes, self.where)
        return assigned, used & np.isin(assigned, held_out_splits)

    def write_rows(self, rejects: IO[str]) -> dict[str, Any]:
        """Write each split's file of examples, and return the counts of texts and images.

        Texts with a broken image are left out, and so are a user's own training captions of images
        that are also held out. Both are listed in `rejects`.
        """
        source = self.source
        assigned, is_held_out = self.survey()
        training = [source.splits.index(split) for split in source.train_splits]
        # Mark the images whose pixels equal a held-out image's, but only in a user's own captions.
        # A published training split stays as it is, so that its scores are comparable.
        shared = np.isin(self.pixel_hashes, self.pixel_hashes[is_held_out])
        shared &= source.own and source.kind == "captions"
        counts = dict.fromkeys(source.splits, 0)
        in_split = np.zeros((len(source.splits), len(is_held_out)), bool)
        with ExitStack() as stack:
            paths = [
                stack.enter_context(atomic(rows_path(self.job.folder, split_name)))
                for split_name in counts
            ]
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for start, part, named_splits, images in self.texts():
                splits = named_splits if assigned is None else assigned[images[:, 0]]
                broken = np.asarray(self.broken[images].any(axis=1))
                leaked = shared[images[:, 0]] & np.isin(splits, training) & ~broken
                self.skipped.update({BROKEN: int(broken.sum()), SHARED: int(leaked.sum())})
                self._write_text_rejects(rejects, start, images, broken, leaked)
                ids = (Matrix([part], name).chunks[0] for name in ("token_ids", "word_ids"))
                self.tokens += self.job.tokenizer.count_unknown(*ids)
                matrix = np.column_stack([start + np.arange(len(images)), images]).astype(ROW_TYPE)
                self.digest.update(part.facts["digest"].encode())
                for number, split in enumerate(source.splits):
                    kept = matrix[(splits == number) & ~broken & ~leaked]
                    files[number].write(kept.tobytes())
                    self.digest.update(split.encode() + kept.tobytes())
                    counts[split] += len(kept)
                    in_split[number, kept[:, 1:]] = True
        self.digest.update(self.file_hashes.tobytes())
        return {
            "texts": counts,
            "images": int(in_split.any(axis=0).sum()),
            "images_by_split": dict(zip(source.splits, in_split.sum(axis=1).tolist(), strict=True)),
            "training_images": int(in_split[training].any(axis=0).sum()),
            "training_texts": sum(counts[split] for split in source.train_splits),
        }

    def _write_text_rejects(
        self, rejects: IO[str], start: int, images: NDArray, broken: NDArray, leaked: NDArray
    ) -> None:
        """List the broken and leaked texts of the part that begins at row `start`."""
        for row in np.flatnonzero(broken | leaked).tolist():
            place = self.index.place_of_text(start + row)
            if leaked[row]:
                _write_reject(rejects, SHARED, place)
                continue
            image = next(int(image) for image in images[row] if self.broken[image])
            name = self.image_value(image, "name")
            problem = self.image_value(image, "problem")
            _write_reject(rejects, BROKEN, place, name=name, problem=problem)

    def write_index_rejects(self, rejects: IO[str]) -> None:
        """Count and list the records that were already rejected when the index was written."""
        for reason, where in self.index.rejected():
            self.skipped[reason] += 1
            _write_reject(rejects, reason, where)

    def check_tolerance(self, tolerance: Tolerance, used: int) -> float:
        """Refuse too many rejected records or [UNK] tokens. Return the share of [UNK] tokens."""
        unknown_share = self.tokens[0] / max(1, self.tokens[1])
        facts = {"skipped": self.skipped, "texts": {"": used}, "unknown_share": unknown_share}
        for problem in tolerance.problems(facts, self.source.own):
            self._delete_image_parts(np.flatnonzero(self.broken))
            raise InputError(f"{self.where}: {problem} See {self.job.folder / REJECTED_FILE}.")
        return round(float(unknown_share), 6)


def _write_reject(rejects: IO[str], reason: str, place: str, **more: str) -> None:
    print(json.dumps({"reason": reason, "place": place} | more, ensure_ascii=False), file=rejects)


def _without_folders(text: str, job: PrepareJob) -> str:
    """Remove the source's folders from a message.

    A store's facts go into reports and records, which must name none of the user's folders.
    """
    for path in job.reading.paths.values():
        if path.is_absolute():
            text = text.replace(f"{path.parent}/", "")
    return text


def finish(job: PrepareJob, index: Index, tolerance: Tolerance) -> dict[str, Any]:
    """Write the store's splits, rejects and tokenizer. Return the facts for `store.json`."""
    finisher = _Finisher(job, index)
    with atomic(job.folder / REJECTED_FILE) as partial, partial.open("w", encoding="utf-8") as file:
        counts = finisher.write_rows(file)
        finisher.write_index_rejects(file)
    unknown = finisher.check_tolerance(tolerance, sum(counts["texts"].values()))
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
        "skipped": dict(+finisher.skipped),  # The + drops counts of 0.
        "broken_images": int(finisher.broken.sum()),
        "records": index.text_count + sum(1 for _ in index.rejected()),
        "unknown_share": unknown,
        "warnings": [_without_folders(text, job) for text in index.warnings()],
    }
    return counts | measured | {"kind": job.source.kind, "layout": layout}
