"""What is refused, so that one faulty file cannot use up a job's memory or time."""

PIXELS = 100_000_000
IMAGE_SIDE = 1_000_000
IMAGE_BYTES = 128 << 20  # also of a video, and of an image's metadata once unpacked
TEXT_CHARACTERS = 10_000
LINE_CHARACTERS = 16 << 20
# An archive may expand to this many times its size, and any to EXPANSION_FLOOR bytes.
EXPANSION = 100
EXPANSION_FLOOR = 256 << 20
NESTING = 100  # of JSON and YAML
YAML_CHARACTERS = 200_000
YAML_VALUES = 30_000  # with each alias written out
SWEEP = 1_000  # combinations
SCORED_RUNS = 50_000
# A data set's defaults for the shares of faulty records, and of tokens that are [UNK].
REJECTED_SHARE = 0.2
UNKNOWN_SHARE = 0.5
