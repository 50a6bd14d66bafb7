"""Decoding and encoding a video file."""

import io
from collections.abc import Sequence
from typing import Any

import av
import numpy as np
from PIL import Image

from maskmill.core import limits
from maskmill.data.images.decoding import Unreadable


def frames(content: bytes, count: int) -> list[Image.Image]:
    """Divide an MP4 into `count` equal segments, and return the middle frame of each."""
    try:
        # The format is forced, because a playlist named .mp4 would make FFmpeg open other files.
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
    """Return an MP4 in lossless H.264 at 8 frames a second. Equal frames give equal bytes."""
    content = io.BytesIO()
    with av.open(content, "w", format="mp4", options={"fflags": "bitexact"}) as container:
        stream: Any = container.add_stream("libx264rgb", 8, {"qp": "0", "threads": "1"})
        stream.width, stream.height = images[0].size
        stream.pix_fmt = "rgb24"
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode(None))  # None flushes the encoder.
    return content.getvalue()
