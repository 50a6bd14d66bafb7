"""A metric of your own: it is computed from the outcomes, so adding it trains nothing."""


def reciprocal_rank(queries):
    """In percent, for the captions that look for their image. NaN leaves out the other queries."""
    return 100 / queries["rank"].where(queries["kind"] == "image")
