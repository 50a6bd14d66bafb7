"""What is refused unread, so that one faulty file cannot use up a job's memory or time."""

PIXELS = 100_000_000
IMAGE_BYTES = 128 << 20  # also of a video
TEXT_CHARACTERS = 10_000
LINE_CHARACTERS = 16 << 20
# An archive may expand to this many times its size, and any to EXPANSION_FLOOR bytes.
EXPANSION = 100
EXPANSION_FLOOR = 256 << 20
