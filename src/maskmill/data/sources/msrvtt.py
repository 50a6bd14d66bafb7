"""MSR-VTT (Xu et al., 2016) in the 1k-A split of Yu et al. (2018). Its pictures are videos."""

from collections.abc import Iterator

from maskmill.data.readers.archives import Archive
from maskmill.data.readers.columns import Wanted
from maskmill.data.readers.delimited import UNQUOTED_COMMAS, open_delimited
from maskmill.data.sources.base import Example, File, Reading, Source, example_of, images_in


def _read(reading: Reading) -> Iterator[Example]:
    files = Archive(reading.paths["splits"])
    test_videos = set()
    wanted = Wanted(accept=(UNQUOTED_COMMAS,))
    for place, row in open_delimited(files.document("MSRVTT_JSFUSION_test.csv"), wanted).rows:
        video = row["image"]
        test_videos.add(video)
        yield example_of(place, row, "test", id=video, pictures=(f"{video}.mp4",))
    # The 9,000 training clips of this split are simply all the others.
    for place, sentence in files.document("MSRVTT_data.json").records("sentences"):
        video = sentence["video_id"]
        if video not in test_videos:
            row = {"id": sentence["sen_id"], "image": f"{video}.mp4", "text": sentence["caption"]}
            yield example_of(place, row, "train")


MSRVTT = Source(
    "clips",
    _read,
    images_in("videos"),
    splits=("train", "test"),
    files={
        "videos": File(
            ("MSRVTT.zip", "MSRVTT"),
            "https://www.robots.ox.ac.uk/~maxbain/frozen-in-time/data/MSRVTT.zip",
        ),
        "splits": File(
            ("msrvtt_data.zip", "msrvtt_data"),
            "https://github.com/ArrowLuo/CLIP4Clip/releases/download/v0.0/msrvtt_data.zip",
        ),
    },
    jobs=2,
)
