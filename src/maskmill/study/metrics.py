"""Checking a user's own metric, which `tasks.NAME.metrics` names."""

import inspect

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, is_plugin

# The keywords that a metric can name, and the store's column that each is read from.
STORE_COLUMNS = {"texts": "text", "answers": "answers"}


def check_metric_name(name: str) -> str:
    """Return `name`, or raise an InputError if it is not written as module:function."""
    if not is_plugin(name):
        raise InputError(
            f"{name!r} is not a function of yours. Name one as module:function. maskmill's own "
            "metrics are always computed."
        )
    return name


def check_metric(plugin: Plugin) -> None:
    """Load a user's metric, and check that it takes the arguments that it will be given."""
    function = plugin.load()
    if not callable(function):
        raise InputError(f"{plugin.file}: {plugin.name} is not a function. Name one.")
    signature = inspect.signature(function)
    try:
        signature.bind(None, **{key: None for key in STORE_COLUMNS if key in signature.parameters})
    except TypeError as error:
        raise InputError(
            f"{plugin.file}: {plugin.name} cannot be called ({error}). It is called as "
            "function(queries), with `texts` and `answers` if it names those keywords."
        ) from None
