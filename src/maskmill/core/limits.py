"""Limits on input, so that one faulty file cannot use up a job's memory or time."""

PIXELS = 100_000_000  # in one image
IMAGE_SIDE = 1_000_000  # in pixels
# The size of one image or video file, and of an image's metadata once unpacked.
IMAGE_BYTES = 128 << 20
TEXT_CHARACTERS = 10_000  # in one caption, question or statement
LINE_CHARACTERS = 16 << 20  # in one line of a text file
# An archive may expand to this many times its size, and always to EXPANSION_FLOOR bytes.
EXPANSION = 100
EXPANSION_FLOOR = 256 << 20
NESTING = 100  # levels of JSON and YAML
YAML_CHARACTERS = 200_000
YAML_VALUES = 30_000  # counted with each alias written out
SWEEP = 1_000  # combinations of values in one sweep
SCORED_RUNS = 50_000
# The default limits on a data set's shares of faulty records, of cut texts and of [UNK] tokens.
REJECTED_SHARE = 0.05
CUT_SHARE = 0.1
UNKNOWN_SHARE = 0.5
