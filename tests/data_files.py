"""Small files of a user's data, and `maskmill data check` on them."""

import io
import tarfile

from helpers import encoded, maskmill, noise_image

TEXTS = ["a green kettle on a shelf", "two boats by a pier", "a ladder against a barn"]
PHOTOS = [encoded(noise_image(8, 8, n), "JPEG") for n in range(6)]
NAMES = ["0.jpg", "1.jpg", "2.jpg"]
RECORDS = [{"filename": name, "caption": text} for name, text in zip(NAMES, TEXTS, strict=True)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def shard(*members):
    """Return a tar file with these (name, content) members, in this order."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return content.getvalue()


def check(path, *options):
    return maskmill("data", "check", path, "--json", *options)


def pairs(found):
    """Return each example's (image, text), after asserting that no record went uncounted."""
    assert found["records"] == found["texts"] + found["rejected"]
    return [(*example["images"], example["text"]) for example in found["examples"]]
