"""Finishing a store: turning its parts into splits, a list of rejects and summary facts."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from maskmill.core.errors import InputError
from maskmill.core.files import atomic, write_text
from maskmill.data.store import parts
from maskmill.data.store.accounts import BROKEN, SHARED, Tolerance, cut_facts
from maskmill.data.store.arrow import MappedTable, Matrix
from maskmill.data.store.images import StoredImages
from maskmill.data.store.index import Index
from maskmill.data.store.parts import PrepareJob
from maskmill.data.store.reading import REJECTED_FILE, rows_path
from maskmill.data.store.splitting import Splitter
from maskmill.data.text.language import NOT_ENGLISH, looks_english
from maskmill.data.text.tokenizer import TOKENIZER_FILE, TextTokenizer


def token_facts(text_parts: Sequence[MappedTable], tokenizer: TextTokenizer) -> dict[str, Any]:
    """Return the share of [UNK] tokens in these parts, and how many of their texts are cut."""
    tokens = np.zeros(2, int)  # the number of [UNK] tokens, and of all tokens
    cut = max_tokens = 0
    for part in text_parts:
        token_ids, word_ids = (Matrix([part], name).chunks[0] for name in ("token_ids", "word_ids"))
        tokens += tokenizer.count_unknown(token_ids, word_ids)
        max_tokens = word_ids.shape[1]
        full_texts = part.table["text"].filter(word_ids[:, -2] >= 0).to_pylist()
        cut += tokenizer.count_cut(full_texts, max_tokens)
        part.release()
    return {
        "unknown_share": round(float(tokens[0] / max(1, tokens[1])), 6),
        "cut": cut_facts(cut, sum(part.table.num_rows for part in text_parts), max_tokens),
    }


def _require_usable(splitter: Splitter, images: StoredImages, index: Index) -> None:
    """Refuse broken evaluation images, and data with no usable example."""
    if len(splitter.lost):
        faulty = splitter.lost
        others = f" {len(faulty) - 1} more cannot be used either." if len(faulty) > 1 else ""
        template = (
            f"{{name}} is an evaluation image, and {{problem}}.{others} Scores on part of a "
            "split would not be comparable, so restore it."
        )
    elif splitter.used.any():
        return
    elif images.broken.any():
        faulty = np.flatnonzero(images.broken)
        template = "{name} cannot be used: {problem}. No text has a usable image. Check `images`."
    else:
        raise InputError(f"{splitter.where}: no usable example. Check that it is the right data.")
    first = int(faulty[0])
    message = template.format(**{key: images.value(first, key) for key in ("name", "problem")})
    images.delete_parts(faulty)
    raise InputError(f"{index.place_of(first)}: {message}")


def rejects(splitter: Splitter, index: Index) -> Iterator[dict[str, str]]:
    """Yield the reason and the place of every record that is left out."""
    images = splitter.images
    for block in splitter:
        for row in np.flatnonzero(block.broken | block.leaked).tolist():
            assert images
            place = index.place_of_text(int(block.rows[row]))
            if block.leaked[row]:
                yield {"reason": SHARED, "place": place}
                continue
            image = next(int(image) for image in block.images[row] if images.broken[image])
            details = {key: images.value(image, key) for key in ("name", "problem")}
            yield {"reason": BROKEN, "place": place} | details
    yield from ({"reason": reason, "place": place} for reason, place in index.rejected())


def _write_rows(job: PrepareJob, splitter: Splitter, images: StoredImages) -> str:
    """Write each split's file of examples, and return the store's fingerprint."""
    splits = job.source.splits
    digest = hashlib.sha256()
    with ExitStack() as stack:
        paths = [stack.enter_context(atomic(rows_path(job.folder, split))) for split in splits]
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for block, part in zip(splitter, splitter.text_parts, strict=True):
            digest.update(part.facts["digest"].encode())
            for number, split in enumerate(splits):
                examples = block.examples(number).tobytes()
                files[number].write(examples)
                digest.update(split.encode() + examples)
    digest.update(images.file_hashes.tobytes())
    if images.value_range and job.source.own:
        digest.update(json.dumps(images.value_range).encode())
    return digest.hexdigest()


def _warnings(job: PrepareJob, index: Index) -> list[str]:
    """Return the warnings of the reading, without the source's folders.

    A store's facts go into reports and records, which must name none of the user's folders.
    """
    warnings = index.warnings()
    for path in job.reading.paths.values():
        if path.is_absolute():
            warnings = [text.replace(f"{path.parent}/", "") for text in warnings]
    if job.has_english_tags and not looks_english(index.texts(0, parts.TEXTS_PER_PART)["text"]):
        warnings.append(f"{NOT_ENGLISH}, so figures by word class mean nothing for them.")
    return warnings


def finish(job: PrepareJob, index: Index, tolerance: Tolerance) -> dict[str, Any]:
    """Write the store's splits, rejects and tokenizer. Return the facts for `store.json`."""
    source = job.source
    folder = job.folder
    layout = parts.layout_of(index)
    splitter = Splitter(folder, layout, source, job.reading)
    images, where = splitter.images, splitter.where
    assert images
    _require_usable(splitter, images, index)
    if source.own and job.reading.sizes and not splitter.is_unsplit:
        raise InputError(
            f"{where}: it names its own splits, so the data set's `sizes` has no effect. Remove it."
        )
    with atomic(folder / REJECTED_FILE) as partial, partial.open("w", encoding="utf-8") as file:
        for reject in rejects(splitter, index):
            print(json.dumps(reject, ensure_ascii=False), file=file)
    facts = splitter.facts(reason for reason, _ in index.rejected())
    facts |= token_facts(splitter.text_parts, job.tokenizer)
    if problems := tolerance.problems(facts, source.own):
        images.delete_parts(np.flatnonzero(images.broken))
        listed = f" {folder / REJECTED_FILE} lists the rejects." if facts["skipped"] else ""
        raise InputError(f"{where}: {' '.join(problems)}{listed}")
    write_text(folder / TOKENIZER_FILE, job.tokenizer.definition)
    return facts | {
        "fingerprint": _write_rows(job, splitter, images),
        "value_range": images.value_range if source.own else None,
        "warnings": _warnings(job, index),
        "kind": source.kind,
        "layout": layout | {"pictures": source.pictures, "image_bytes": images.total_bytes},
    }
