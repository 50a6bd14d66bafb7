"""The watchdog's earlier place, until every import names `maskmill.core`."""

from maskmill.core.watchdog import GPU_MINUTES, feed, set_limit, watching

__all__ = ["GPU_MINUTES", "feed", "set_limit", "watching"]
