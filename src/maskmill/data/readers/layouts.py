"""Read the JSON layouts that published data sets use, and that people copy for their own data."""

import itertools
import json
import sqlite3
from collections.abc import Iterator
from typing import Any

from maskmill.core.errors import InputError
from maskmill.data.readers.archives import is_image
from maskmill.data.readers.documents import Document, inner_records
from maskmill.data.readers.rows import USE_A_READER, PlacedRow, as_text, as_texts


def coco(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each caption in `annotations`, with the file name that `images` gives."""
    database = sqlite3.connect("")  # This database is temporary, and moves to disk when large.
    database.execute("create table images (id primary key, record)")

    def image_with(image_id: str) -> dict[str, Any]:
        match = database.execute("select record from images where id = ?", (image_id,)).fetchone()
        return json.loads(match[0]) if match else {}

    for place, image in document.records("images"):
        image_id = as_text(image["id"], "id", place)
        database.execute(
            "insert or ignore into images values (?, ?)", (image_id, json.dumps(image))
        )
        if image["file_name"] != image_with(image_id)["file_name"]:
            raise InputError(f"{place}: another image has the id {image_id}. Give each its own.")
    for place, caption in document.records("annotations"):
        image = image_with(as_text(caption["image_id"], "image_id", place))
        row = {"id": caption.get("id"), "text": caption.get("caption"), "fields": image | caption}
        if image:
            row["image"] = image["file_name"]
        else:
            row["problem"] = "texts of unlisted images"
        yield place, row


def karpathy(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each sentence of each image, and an empty text for an image with none."""
    for place, image in document.records("images"):
        folder = f"{image['filepath']}/" if image.get("filepath") else ""
        image_fields = {
            "image": f"{folder}{image['filename']}",
            "split": image.get("split"),
            "aliases": (f"coco:{image['cocoid']}",) if "cocoid" in image else (),
        }
        for sentence in inner_records(place, image, "sentences") or [{}]:
            text = sentence.get("raw") or " ".join(map(str, sentence.get("tokens") or ()))
            row = {"id": sentence.get("sentid"), "text": text, "fields": image | sentence}
            yield place, image_fields | row


def visual_genome(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each region's phrase, with the region's `area` in pixels."""
    for place, image in document.records():
        for region in inner_records(place, image, "regions"):
            name = f"{region['image_id']}.jpg"
            row = {"id": region["region_id"], "image": name, "text": region["phrase"]}
            row["area"] = (region.get("width") or 0) * (region.get("height") or 0)
            yield place, row | {"fields": region}


def sbu(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each position in the parallel lists `image_urls` and `captions`."""
    urls = document.json("items", "image_urls.item")
    captions = document.json("items", "captions.item")
    missing = object()
    for number, (url, text) in enumerate(itertools.zip_longest(urls, captions, fillvalue=missing)):
        if url is missing or text is missing:
            raise InputError(
                f"{document.name}: image_urls and captions differ in length. Get the file again."
            )
        yield f"{document.name}, captions[{number}]", {"image": url, "text": text}


def by_image(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each key of {"a.jpg": "a caption", "17": ["one", "another"]}."""
    for name, text in document.json("kvitems", ""):
        if any(map(is_image, as_texts(text, "text", f"{document.name}, {name}"))):
            raise InputError(
                f"{document.name}, {name}: this key holds the names of images, where a caption "
                f"was expected. Save a list of records with an image and a text. {USE_A_READER}"
            )
        yield f"{document.name}, {name}", {"image": name, "text": text}


def by_id(document: Document, under: str) -> Iterator[PlacedRow]:
    """Yield the records of {"17": {"caption": "a caption"}}, by column name and not yet by role.

    under: the top-level key that holds this object, or "" if the object is the whole file.
    A record's key becomes its `id`, which also names the image if no column does.
    """
    for key, value in document.json("kvitems", under):
        place = f"{document.name}, {key}"
        records = value if isinstance(value, list) else [value]
        for record in records:
            if not isinstance(record, dict):
                raise InputError(
                    f"{place}: expected a JSON object, as other keys have. {USE_A_READER}"
                )
            yield place, {"id": key} | record


def by_column(document: Document) -> Iterator[PlacedRow]:
    """Yield the records of a table saved by columns, by column name and not yet by role.

    pandas writes {"image": {"0": "a.jpg"}, "caption": {"0": "a caption"}}. Lists work too.
    """
    columns = {}
    for name, cells in document.json("kvitems", ""):
        if isinstance(cells, list):
            columns[name] = dict(enumerate(cells))
        elif isinstance(cells, dict):
            columns[name] = cells
    row_keys = next(iter(columns.values()), {}).keys()
    if any(cells.keys() != row_keys for cells in columns.values()):
        raise InputError(f"{document.name}: its columns differ in length. Give each row all cells.")
    for key in row_keys:
        yield f"{document.name}, row {key}", {name: cells[key] for name, cells in columns.items()}


def vqa(questions: Document, annotations: Document | None) -> Iterator[PlacedRow]:
    """Yield a row for each question.

    If `annotations` answers the question, the row has every annotator's answer under `answer`,
    and VQA's multiple_choice_answer under `consensus`.
    """
    answers_by_question = {}
    if annotations:
        for place, annotation in annotations.records("annotations"):
            # Joined into one string, the answers take a fifth of the memory.
            answers = inner_records(place, annotation, "answers")
            joined = "\0".join(str(answer["answer"]) for answer in answers)
            consensus = annotation["multiple_choice_answer"]
            answers_by_question[annotation["question_id"]] = (joined, consensus)
    coco_folder = next(questions.json("items", "data_subtype"), None)  # such as train2014
    for place, question in questions.records("questions"):
        question_id = question["question_id"]
        image_id = question["image_id"]
        image = image_id
        if coco_folder and isinstance(image_id, int):
            image = f"COCO_{str(coco_folder).replace('-dev', '')}_{image_id:012d}.jpg"
        text = question["question"]
        row = {"id": question_id, "image": image, "image_id": image_id, "text": text}
        if question_id in answers_by_question:
            joined, consensus = answers_by_question[question_id]
            row |= {"answer": joined.split("\0"), "consensus": consensus}
        yield place, row | {"fields": question}


def nlvr2(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each statement. A `group` is one sentence with its several image pairs."""
    for place, record in document.json_lines():
        parts = str(record["identifier"]).split("-")
        if len(parts) != 4:
            raise InputError(f"{place}: expected an identifier such as dev-850-0-0. Fix it.")
        split, set_id, pair_id, sentence_id = parts
        row = {
            "id": record["identifier"],
            "text": record["sentence"],
            "label": record["label"],
            "image": f"{split}-{set_id}-{pair_id}-img0.png",
            "image2": f"{split}-{set_id}-{pair_id}-img1.png",
            "group": f"{split}-{set_id}-{sentence_id}",
            "fields": record,
        }
        yield place, row


def winoground(document: Document) -> Iterator[PlacedRow]:
    """Yield a row for each caption, with its own image first and the case's other image second."""
    for place, case in document.json_lines():
        for own in (0, 1):
            images = {"image": case[f"image_{own}"], "image2": case[f"image_{1 - own}"]}
            row = {"id": f"{case['id']}#{own}", "text": case[f"caption_{own}"], "group": case["id"]}
            yield place, row | images
