"""The JSON layouts that published data sets use, and that people copy for their own."""

import itertools
import sqlite3
from collections.abc import Iterator

from maskmill.data.readers.documents import Document, inner_records
from maskmill.data.readers.rows import USE_A_READER, Row, as_text
from maskmill.errors import InputError


def coco(document: Document) -> Iterator[Row]:
    names = sqlite3.connect("")  # Temporary, and on disk once it is large.
    names.execute("create table images (id primary key, name)")
    for place, image in document.records("images"):
        cells = [as_text(image[key], key, place) for key in ("id", "file_name")]
        names.execute("insert or ignore into images values (?, ?)", cells)
        if (
            names.execute("select name from images where id = ?", cells[:1]).fetchone()[0]
            != cells[1]
        ):
            raise InputError(f"{place}: another image has the id {cells[0]}. Give each its own.")
    for place, caption in document.records("annotations"):
        image_id = as_text(caption["image_id"], "image_id", place)
        found = names.execute("select name from images where id = ?", (image_id,)).fetchone()
        row = {"id": caption.get("id"), "text": caption["caption"]}
        yield (
            place,
            row | ({"image": found[0]} if found else {"problem": "texts of unlisted images"}),
        )


def karpathy(document: Document) -> Iterator[Row]:
    for place, image in document.records("images"):
        folder = f"{image['filepath']}/" if image.get("filepath") else ""
        shared = {"image": f"{folder}{image['filename']}", "split": image.get("split")}
        shared["aliases"] = (f"coco:{image['cocoid']}",) if "cocoid" in image else ()
        for sentence in inner_records(place, image, "sentences") or [{}]:
            text = sentence.get("raw") or " ".join(map(str, sentence.get("tokens") or ()))
            yield place, shared | {"id": sentence.get("sentid"), "text": text}


def visual_genome(document: Document) -> Iterator[Row]:
    for place, image in document.records():
        for region in inner_records(place, image, "regions"):
            name = f"{region['image_id']}.jpg"
            row = {"id": region["region_id"], "image": name, "text": region["phrase"]}
            yield place, row | {"area": (region.get("width") or 0) * (region.get("height") or 0)}


def sbu(document: Document) -> Iterator[Row]:
    lists = (document.json("items", f"{key}.item") for key in ("image_urls", "captions"))
    for number, (url, text) in enumerate(itertools.zip_longest(*lists, fillvalue=...)):
        if ... in (url, text):
            raise InputError(
                f"{document.name}: image_urls and captions differ in length. Get the file again."
            )
        yield f"{document.name}, captions[{number}]", {"image": url, "text": text}


def by_image(document: Document) -> Iterator[Row]:
    """{"a.jpg": "a caption", "17": ["one", "another"]}"""
    for name, text in document.json("kvitems", ""):
        yield f"{document.name}, {name}", {"image": name, "text": text}


def by_id(document: Document, under: str) -> Iterator[Row]:
    """{"17": {"caption": "a caption"}}. The key is the record's id, and else its image."""
    for key, value in document.json("kvitems", under):
        for record in value if isinstance(value, list) else [value]:
            place = f"{document.name}, {key}"
            if not isinstance(record, dict):
                raise InputError(f"{place}: expected a JSON object, as above it. {USE_A_READER}")
            yield place, {"id": key} | record


def by_column(document: Document) -> Iterator[Row]:
    """{"image": {"0": "a.jpg"}, "caption": {"0": "a caption"}}, as pandas writes it, or lists."""
    columns = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells
        for name, cells in document.json("kvitems", "")
        if isinstance(cells, list | dict)
    }
    rows = next(iter(columns.values()), {}).keys()
    if any(cells.keys() != rows for cells in columns.values()):
        raise InputError(f"{document.name}: its columns differ in length. Give each row all cells.")
    for row in rows:
        yield f"{document.name}, row {row}", {name: cells[row] for name, cells in columns.items()}


def vqa(questions: Document, annotations: Document | None) -> Iterator[Row]:
    answered = {}
    for place, row in annotations.records("annotations") if annotations else ():
        # Joined, they take a fifth of the memory.
        crowd = "\0".join(str(given["answer"]) for given in inner_records(place, row, "answers"))
        answered[row["question_id"]] = crowd, row["multiple_choice_answer"]
    folder = next(questions.json("items", "data_subtype"), None)
    for place, question in questions.records("questions"):
        number, image = question["question_id"], question["image_id"]
        official = folder and isinstance(image, int)
        name = f"COCO_{str(folder).replace('-dev', '')}_{image:012d}.jpg" if official else image
        row = {"id": number, "image": name, "image_id": image, "text": question["question"]}
        if number in answered:
            row |= {"answer": answered[number][0].split("\0"), "consensus": answered[number][1]}
        yield place, row


def nlvr2(document: Document) -> Iterator[Row]:
    for place, row in document.json_lines():
        if len(parts := str(row["identifier"]).split("-")) != 4:
            raise InputError(f"{place}: expected an identifier such as dev-850-0-0. Mend it.")
        part, image_set, pair, wording = parts
        yield (
            place,
            {
                "id": row["identifier"],
                "text": row["sentence"],
                "label": row["label"],
                "image": f"{part}-{image_set}-{pair}-img0.png",
                "image2": f"{part}-{image_set}-{pair}-img1.png",
                "group": f"{part}-{image_set}-{wording}",
            },
        )


def winoground(document: Document) -> Iterator[Row]:
    """A row per caption, with its own image first and the case's other image second."""
    for place, case in document.json_lines():
        for own in (0, 1):
            names = {"image": case[f"image_{own}"], "image2": case[f"image_{1 - own}"]}
            row = {"id": f"{case['id']}#{own}", "text": case[f"caption_{own}"], "group": case["id"]}
            yield place, row | names
