"""A few photographs with made-up labels, in the official layouts of the real data sets."""

import io
import itertools
import json
import tarfile
import zipfile

import av
from helpers import SHARED, encoded, noise_image
from PIL import Image

CAPTIONS = ("A dog runs on the grass .", "Two children ride a surfboard .", "A man in a red hat .")


def photographs(real=True):
    """Yield JPEG files of mixed shapes without end: real photographs, if any, and then noise."""
    shapes = itertools.cycle([(160, 120), (100, 150), (128, 128)])
    path = SHARED / "flickr8k/Flickr8k_Dataset.zip"
    if real and path.exists():
        with zipfile.ZipFile(path) as photos:
            for name, shape in zip(photos.namelist(), shapes, strict=False):
                yield encoded(Image.open(photos.open(name)).resize(shape), "JPEG")
    for seed, shape in enumerate(shapes):
        yield encoded(noise_image(*shape, seed), "JPEG")


def write_zip(path, members):
    """Write a zip from a dict of names to contents. All but bytes and text is written as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(
                name, content if isinstance(content, bytes | str) else json.dumps(content)
            )


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def flickr8k(folder, **changed):
    """Write Flickr8k's two zips with 8 photos. `changed` replaces, adds or (None) removes some."""
    splits = {"train": range(4), "dev": range(4, 6), "test": range(6, 8)}
    lines = [f"{n}.jpg#{k}\t{text}" for n in range(8) for k, text in enumerate(CAPTIONS)]
    text = {}
    for split, numbers in splits.items():
        text[f"Flickr_8k.{split}Images.txt"] = "".join(f"{n}.jpg\n" for n in numbers)
    text["Flickr8k.token.txt"] = "\n".join([*lines, "9.jpg.1#0\tIt has no photo ."])
    write_zip(folder / "Flickr8k_text.zip", text)
    photos = dict(zip(map(str, range(8)), photographs(real=False), strict=False)) | changed
    members = {
        f"Flicker8k_Dataset/{n}.jpg": photo for n, photo in photos.items() if photo is not None
    }
    write_zip(
        folder / "Flickr8k_Dataset.zip", members | {"__MACOSX/Flicker8k_Dataset/._0.jpg": b""}
    )


def _karpathy(names, splits):
    """Return the content of a file of Karpathy's splits, with one caption per image."""
    images = []
    for n, (name, split) in enumerate(zip(names, splits, strict=True)):
        sentences = [{"raw": CAPTIONS[n % 3], "sentid": n}]
        image = {"filename": name, "split": split, "sentences": sentences}
        if "COCO" in name:
            image |= {"cocoid": n, "filepath": name.split("_")[1]}
        images.append(image)
    return {"images": images}


def _coco_and_vqa(data, photos):
    folders = {"train2014": [0, 1], "val2014": [2, 3, 4, 5], "test2015": [6]}
    names = []
    for folder, ids in folders.items():
        files = [f"COCO_{folder}_{n:012d}.jpg" for n in ids]
        write_zip(data / f"coco/{folder}.zip", {f"{folder}/{file}": next(photos) for file in files})
        names += files
        part = folder[:-4].title()
        questions = [{"question_id": 10 + n, "image_id": n, "question": "What is it?"} for n in ids]
        name = f"v2_OpenEnded_mscoco_{folder}_questions.json"
        write_zip(data / f"vqa2/v2_Questions_{part}_mscoco.zip", {name: {"questions": questions}})
        answers = [{"answer": answer} for answer in ["dog"] * 5 + ["hat"] * 5]
        annotations = [
            {
                "question_id": 10 + n,
                "answers": answers,
                "multiple_choice_answer": ("dog", "hat")[n % 2],
            }
            for n in ids
        ]
        if part != "Test":
            name = f"v2_mscoco_{folder}_annotations.json"
            write_zip(
                data / f"vqa2/v2_Annotations_{part}_mscoco.zip",
                {name: {"annotations": annotations}},
            )
    splits = ["train", "train", "restval", "val", "test", "test"]
    flickr = _karpathy([f"{n}.jpg" for n in range(4)], ["train", "val", "test", "test"])
    members = {"dataset_coco.json": _karpathy(names[:6], splits), "dataset_flickr30k.json": flickr}
    write_zip(data / "coco/caption_datasets.zip", members)


def _visual_genome(data, photos):
    """Image 2 is a COCO training image, 3 one of its val images and 4 one of its test images."""
    folder = data / "visual_genome"
    coco_ids = {1: None, 2: 0, 3: 3, 4: 4}
    write_zip(folder / "images.zip", {f"VG_100K/{n}.jpg": next(photos) for n in (1, 3)})
    write_zip(folder / "images2.zip", {f"VG_100K_2/{n}.jpg": next(photos) for n in (2, 4)})
    images = [{"image_id": n, "coco_id": coco_id} for n, coco_id in coco_ids.items()]
    write_zip(folder / "image_data.json.zip", {"image_data.json": images})
    phrases = ("a dog", "a dog ", "")
    regions = []
    for n in coco_ids:
        of_image = [
            {"region_id": 10 * n + k, "image_id": n, "phrase": phrase}
            for k, phrase in enumerate(phrases)
        ]
        regions.append({"regions": of_image})
    write_zip(folder / "region_descriptions.json.zip", {"region_descriptions.json": regions})


def paper(data):
    """Write every data set of the masking paper to the folder `data`."""
    photos = photographs()
    _coco_and_vqa(data, photos)
    _visual_genome(data, photos)
    for name in ("sbu", "cc3m"):
        for n in range(2):
            members = {"000.jpg": next(photos), "000.txt": CAPTIONS[n].encode(), "000.json": b"{}"}
            write_tar(data / f"{name}/{name}-shards/{n:05d}.tar", members)
    names = [f"{n}.jpg" for n in range(4)]
    write_zip(data / "flickr30k/flickr30k-images.zip", {name: next(photos) for name in names})
    for split in ("train", "dev", "test1"):
        pictures = [f"{split}/{split}-7-{pair}-img{n}.png" for pair in (0, 1) for n in (0, 1)]
        write_zip(data / f"nlvr2/{split}_img.zip", {name: next(photos) for name in pictures})
        rows = [
            {"identifier": f"{split}-7-{pair}-0", "sentence": "Both show dogs.", "label": label}
            for pair, label in enumerate(("True", "False"))
        ]
        (data / f"nlvr2/{split}.json").write_text("\n".join(map(json.dumps, rows)))


def winoground(data):
    photos = photographs(real=False)
    cases = [
        {
            "id": n,
            "caption_0": "a mug in some grass",
            "caption_1": "some grass in a mug",
            "image_0": f"ex_{n}_img_0",
            "image_1": f"ex_{n}_img_1",
        }
        for n in (0, 1)
    ]
    names = [f"images/ex_{n}_img_{k}.png" for n in (0, 1) for k in (0, 1)]
    write_zip(data / "winoground/images.zip", {name: next(photos) for name in names})
    (data / "winoground/examples.jsonl").write_text("\n".join(map(json.dumps, cases)))


def clip():
    """Return an MP4 of eight grey frames, each 30 levels brighter than the last."""
    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=4, width=32, height=32)
        for n in range(8):
            frame = av.VideoFrame.from_image(Image.new("RGB", (32, 32), (30 * n,) * 3))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return content.getvalue()


def msrvtt(data):
    """Write MSR-VTT with three videos. video1 is broken, and video2 is the test split."""
    videos = {f"MSRVTT/videos/all/video{n}.mp4": b"cut" if n == 1 else clip() for n in range(3)}
    write_zip(data / "msrvtt/MSRVTT.zip", videos)
    sentences = [{"video_id": f"video{n}", "sen_id": n, "caption": "a clip"} for n in range(3)]
    test_split = 'key,vid_key,video_id,sentence\nret0,msr2,video2,"a clip, brightening"\n'
    members = {"MSRVTT_data.json": {"sentences": sentences}, "MSRVTT_JSFUSION_test.csv": test_split}
    write_zip(data / "msrvtt/msrvtt_data.zip", {f"msrvtt_data/{n}": m for n, m in members.items()})
