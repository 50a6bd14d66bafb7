"""A user's own strategy: one function, named as `module:function`, and the keywords it takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import ArrayLike

from maskmill.core.errors import InputError
from maskmill.core.plugin_inputs import with_inputs
from maskmill.core.plugins import Plugin, find_plugin, user_errors
from maskmill.masking.captions import Captions
from maskmill.masking.draws import Draws

# The keywords that maskmill fills in. A strategy's other keywords are options, set in the study.
SUPPLIED = ("step", "steps", "corpus", "images", "model")


@dataclass(frozen=True)
class PluginStrategy(Plugin):
    """A user's strategy function, with what its signature asks for."""

    keywords: tuple[str, ...] = ()  # the keywords of SUPPLIED that the function names
    options: tuple[str, ...] = ()  # the other keywords that the function names
    required: tuple[str, ...] = ()  # those of `options` that have no default
    any_option: bool = False  # whether the function takes **options
    needs_pmi: bool = True  # whether a PMI table must be built for `captions.group_ids`

    def takes(self, option: str) -> bool:
        """Return whether the function accepts the keyword `option`."""
        return self.any_option or option in self.options

    def __call__(self, captions: Captions, rate: float, draws: Draws) -> ArrayLike:
        return BoundStrategy(self)(captions, rate, draws)


@dataclass(frozen=True)
class BoundStrategy:
    """A strategy with values for its keywords. `select` calls it as (captions, rate, draws)."""

    plugin: Plugin
    values: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.plugin.name

    def __call__(self, captions: Captions, rate: float, draws: Draws) -> ArrayLike:
        function = _function(self.plugin)
        try:
            with user_errors(self.plugin.name):
                return function(captions, rate, draws, **self.values)
        except TypeError as error:  # The call itself failed, before any of the user's code ran.
            raise InputError(
                f"{self.plugin.file}: {self.plugin.name} cannot be called ({error}). It is called "
                "as function(captions, rate, draws), with the keywords that it names."
            ) from None


def _function(plugin: Plugin) -> Callable[..., ArrayLike]:
    """Load the plug-in, and refuse it if it cannot be called."""
    function = plugin.load()
    if not callable(function):
        raise InputError(f"{plugin.file}: {plugin.name} is not a function. Name one.")
    return function


def as_strategy(plugin: Plugin) -> PluginStrategy:
    """Return the plug-in as a strategy, with the keywords that its signature names.

    If the module cannot be imported here, assume a plain function of three arguments. Finished runs
    of the strategy can then still be analysed, and the preflight reports the fault if any run is
    left to train.
    """
    plugin_fields = (plugin.name, plugin.code, plugin.file, plugin.helpers)
    with suppress(InputError, ValueError):
        function = _function(plugin)
        parameters = list(inspect.signature(function).parameters.values())
        positional = [
            p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        named = positional[3:] + [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        options = [p for p in named if p.name not in SUPPLIED]
        return PluginStrategy(
            *plugin_fields,
            keywords=tuple(name for name in SUPPLIED if name in [p.name for p in named]),
            options=tuple(p.name for p in options),
            required=tuple(p.name for p in options if p.default is p.empty),
            any_option=any(p.kind is p.VAR_KEYWORD for p in parameters),
            needs_pmi=bool(getattr(function, "needs_pmi", True)),
            paths=plugin.paths,
        )
    return PluginStrategy(*plugin_fields, paths=plugin.paths)


def find_own_strategy(name: str, folders: Sequence[Path]) -> PluginStrategy:
    """Read the strategy `module:function` from one of `folders`, or an installed module."""
    return as_strategy(with_inputs(find_plugin(name, folders)))


def bind(
    strategy: PluginStrategy,
    available: Mapping[str, object],
    options: Mapping[str, object] | None = None,
) -> BoundStrategy | None:
    """Give a strategy the keywords that it names. Return None if one of them has no value.

    available: values for the keywords of SUPPLIED.
    options: the study's values for the other keywords.
    """
    options = options or {}
    missing_keywords = set(strategy.keywords) - set(available)
    missing_options = set(strategy.required) - set(options)
    if missing_keywords or missing_options:
        return None
    supplied = {key: available[key] for key in strategy.keywords}
    return BoundStrategy(strategy, {**supplied, **options})
