"""Parse names, rates and other values, in the forms in which people type them."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, suggest

_LARGEST_INCHES = 50


def parse_names(value: object) -> list[str]:
    """Return a list of names, given None, one name, "a, b" or a list."""
    if value is None:
        return []
    if isinstance(value, str):
        items: Iterable[object] = value.split(",")
    elif isinstance(value, Iterable):
        items = value
    else:
        items = [value]
    names = (str(item).strip() for item in items)
    return list(dict.fromkeys(name for name in names if name))


def parse_texts(value: object, parameter: str) -> list[str]:
    """Return a list of texts, given one text or several. A comma is part of its text."""
    items = value if isinstance(value, list | tuple) else [value]
    texts = [str(item).strip() for item in items if item is not None and str(item).strip()]
    if not texts:
        raise InputError(f'{parameter}: it is empty. Give a text, or a list such as ["a", "b"].')
    return texts


def normalise_name(name: str) -> str:
    """Return one spelling for "Whole Word" and "whole-word", or for "Image R@1" and "image_r1"."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold()).replace("@", "")


def match_name(
    typed: str, valid: list[str], parameter: str, labels: Mapping[str, str]
) -> str | None:
    """Return the valid name that `typed` spells, or the one whose label it spells, or None."""
    if typed in valid:
        return typed
    spelling = normalise_name(typed)
    matches = [name for name in valid if normalise_name(name) == spelling]
    if not matches:
        matches = [name for name in valid if normalise_name(labels.get(name, name)) == spelling]
    if len(matches) > 1:
        raise InputError(f"{parameter}: {typed!r} could be {' or '.join(matches)}. Write one.")
    return matches[0] if matches else None


def split_names(value: object, valid: Iterable[str]) -> list[str]:
    """Split `value` into names, but keep whole any of the `valid` ones that has a comma in it."""
    if not isinstance(value, str):
        return parse_names(value)
    known = {tuple(map(normalise_name, name.split(","))) for name in valid}
    pieces = value.split(",")
    names = []
    while pieces:
        lengths = range(len(pieces), 1, -1)
        length = next((n for n in lengths if tuple(map(normalise_name, pieces[:n])) in known), 1)
        names.append(",".join(pieces[:length]))
        del pieces[:length]
    return parse_names(names)


def single_name(value: object, valid: list[str], parameter: str) -> str:
    """Return the name in `value`, as it was typed. Refuse no name, or several."""
    typed = split_names(value, valid)
    if len(typed) != 1:
        raise InputError(f"{parameter} takes one name, not {value!r}. Valid: {', '.join(valid)}.")
    return typed[0]


def unknown_name_error(typed: str, valid: list[str], parameter: str) -> InputError:
    return InputError(f"{parameter}: there is no {typed!r}. {suggest(typed, valid)}")


def parse_choice(value: object, valid: Iterable[str], parameter: str) -> str:
    """Return the one of the `valid` names that `value` spells, in any letter case."""
    names = list(valid)
    typed = single_name(value, names, parameter)
    name = match_name(typed, names, parameter, labels={})
    if name is None:
        raise unknown_name_error(typed, names, parameter)
    return name


def parse_number(value: object, parameter: str, whole: bool = False) -> Any:
    """Return a positive float, or with `whole` an int, whether or not it was typed in quotes."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf or (whole and not number.is_integer()):
        kind = "whole number above 0, such as 4" if whole else "number above 0, such as 0.5"
        raise InputError(f"{parameter}: {value!r} is not a {kind}.")
    return int(number) if whole else number


def parse_path(value: object, parameter: str) -> Path:
    """Return the path that `value` spells, in which ~ is the home folder."""
    with suppress(RuntimeError):  # There is no such user as in "~figs".
        if isinstance(value, str | Path):
            return Path(str(value).strip()).expanduser()
    raise InputError(f'{parameter}: {value!r} is no path. Write one such as "~/figures".')


def parse_flag(value: object, parameter: str) -> bool | None:
    """Return True, False or None, given one of those, "yes" or "no", with or without quotes."""
    meanings = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    typed = str(value).strip().casefold()
    if typed not in (*meanings, "none"):
        raise InputError(f"{parameter}: {value!r} is neither True nor False. Write one of those.")
    return meanings.get(typed)


def parse_size(value: object) -> tuple[float, float] | None:
    """Return a figure's width and height in inches, given (5, 2.5), "5, 2.5" or "5 x 2.5"."""
    if value is None:
        return None
    with suppress(ValueError):
        width, height = map(float, re.split("[,x]", re.sub(r"[][()']", "", str(value))))
        if 0 < width <= _LARGEST_INCHES and 0 < height <= _LARGEST_INCHES:
            return width, height
    raise InputError(f"size: {value!r} is no width and height in inches, such as (5, 2.5).")


def parse_rate(value: object, parameter: str = "rate") -> float:
    """Return a rate from 0 to 1, given 60, "60%", "0.6" or 0.6.

    A bare number up to 1 is a share, so 1 means 100%. From 2 to 100 it is a percentage.
    """
    text = str(value).strip()
    has_percent_sign = text.endswith("%")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise InputError(f'{parameter}: {value!r} is not a rate. Write one as 0.6, 60 or "60%".')
    if has_percent_sign and 0 < number < 1:
        raise InputError(
            f"{parameter}: {value!r} is ambiguous. Write {number:g} for {100 * number:g}%, or "
            f"{number / 100:g} for {number:g}%."
        )
    if not has_percent_sign and 1 < number < 2:
        raise InputError(
            f'{parameter}: {value!r} is ambiguous. Write "{number:g}%" for that percentage, or a '
            "share from 0 to 1."
        )
    if has_percent_sign or number > 1:
        return round(number / 100, 12)
    return number
