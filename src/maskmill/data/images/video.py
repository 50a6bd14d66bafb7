"""Decoding and encoding a video file."""

import io
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from PIL import Image

from maskmill import limits
from maskmill.data.images.decoding import Unreadable


def frames(content: bytes, count: int) -> list[Image.Image]:
    """The middle frame of each of `count` equal stretches of an MP4."""
    try:
        # The format is fixed: a playlist under this name would make FFmpeg open other files.
        with av.open(io.BytesIO(content), "r", format="mp4") as container:
            stream = container.streams.video[0]
            if stream.width * stream.height > limits.PIXELS:
                raise Unreadable(f"it has over {limits.PIXELS:,} pixels, which is the limit")
            wanted = ((np.arange(count) + 0.5) * stream.frames / count).astype(int).tolist()
            decoded = enumerate(container.decode(stream))
            taken = {number: frame.to_image() for number, frame in decoded if number in wanted}
            return [taken[number] for number in wanted]
    except (av.FFmpegError, IndexError, KeyError):
        raise Unreadable("it does not decode" if content else "it is empty") from None


def encode(images: Sequence[Image.Image]) -> bytes:
    """An MP4 in lossless H.264, at 8 frames a second. The same frames give the same bytes."""
    content = io.BytesIO()
    with av.open(content, "w", format="mp4", options={"fflags": "bitexact"}) as container:
        stream: Any = container.add_stream("libx264rgb", 8, {"qp": "0", "threads": "1"})
        (stream.width, stream.height), stream.pix_fmt = images[0].size, "rgb24"
        for frame in (*map(av.VideoFrame.from_image, images), None):
            container.mux(stream.encode(frame))
    return content.getvalue()
