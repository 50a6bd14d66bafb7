"""Parse names and rates, in the forms in which people type them."""

import math
import re
from collections.abc import Iterable, Mapping

from maskmill.core.errors import InputError, suggest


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


def split_names(value: object, valid: list[str]) -> list[str]:
    """Split `value` into names, unless it is one valid name that has a comma in it."""
    if isinstance(value, str) and value in valid:
        return [value]
    return parse_names(value)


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
