"""The arithmetic that both models share."""

from typing import Any

from maskmill.settings import EncoderSettings, ModelSettings


def block_flops(encoder: EncoderSettings | ModelSettings, tokens: Any) -> Any:
    """Of a sequence through one transformer block, with no padding. `tokens` may be an array."""
    return tokens * encoder.width * ((8 + 4 * encoder.mlp_ratio) * encoder.width + 4 * tokens)
