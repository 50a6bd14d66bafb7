"""A user's own strategy: one function, named as `module:function`, and the keywords it takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import ArrayLike

from maskmill.errors import InputError
from maskmill.masking.captions import Captions
from maskmill.masking.draws import Draws
from maskmill.plugins import Plugin, find_plugin, user_errors

# The keywords that maskmill fills in. Any other that a strategy names is an option of the study's.
SUPPLIED = ("step", "steps", "corpus", "images", "model")


@dataclass(frozen=True)
class PluginStrategy(Plugin):
    keywords: tuple[str, ...] = ()  # those of SUPPLIED that it names
    options: tuple[str, ...] = ()  # the other keywords that it names
    required: tuple[str, ...] = ()  # those of `options` that have no default
    any_option: bool = False  # it has **options
    needs_pmi: bool = True

    def takes(self, option: str) -> bool:
        return self.any_option or option in self.options

    def __call__(self, captions: Captions, rate: float, draws: Draws) -> ArrayLike:
        return BoundStrategy(self)(captions, rate, draws)


@dataclass(frozen=True)
class BoundStrategy:
    """A strategy with the values of its keywords, as the function of three that `select` takes."""

    plugin: Plugin
    values: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.plugin.name

    def __call__(self, captions: Captions, rate: float, draws: Draws) -> ArrayLike:
        function = _function(self.plugin)
        try:
            with user_errors(self.plugin.name):
                return function(captions, rate, draws, **self.values)
        except TypeError as error:  # It was raised before any line of the user's ran.
            raise InputError(
                f"{self.plugin.file}: {self.plugin.name} cannot be called ({error}). It is called "
                "as function(captions, rate, draws), with the keywords that it names."
            ) from None


def _function(plugin: Plugin) -> Callable[..., ArrayLike]:
    function = plugin.load()
    if not callable(function):
        raise InputError(f"{plugin.file}: {plugin.name} is not a function. Name one.")
    return function


def as_strategy(plugin: Plugin) -> PluginStrategy:
    """Read the function's signature.

    A module that does not import here is taken as a plain function of three arguments. Its finished
    runs can then still be analysed, and the preflight reports the fault if any is left to train.
    """
    read = (plugin.name, plugin.code, plugin.file, plugin.helpers)
    with suppress(InputError, ValueError):
        function = _function(plugin)
        parameters = list(inspect.signature(function).parameters.values())
        positional = [
            p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        named = positional[3:] + [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        options = [p for p in named if p.name not in SUPPLIED]
        return PluginStrategy(
            *read,
            keywords=tuple(name for name in SUPPLIED if name in [p.name for p in named]),
            options=tuple(p.name for p in options),
            required=tuple(p.name for p in options if p.default is p.empty),
            any_option=any(p.kind is p.VAR_KEYWORD for p in parameters),
            needs_pmi=bool(getattr(function, "needs_pmi", True)),
        )
    return PluginStrategy(*read)


def find_own_strategy(name: str, folders: Sequence[Path]) -> PluginStrategy:
    return as_strategy(find_plugin(name, folders))


def bind(
    strategy: PluginStrategy,
    available: Mapping[str, object],
    options: Mapping[str, object] | None = None,
) -> BoundStrategy | None:
    """Give a strategy the keywords that it names, or return None if one is not at hand."""
    options = options or {}
    if set(strategy.keywords) - set(available) or set(strategy.required) - set(options):
        return None
    return BoundStrategy(strategy, {key: available[key] for key in strategy.keywords} | {**options})
