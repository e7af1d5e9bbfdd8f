"""Routing keyword options to the constructors that take them, so that a default is written only there."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ofu.errors import OfuError, check_choice, check_number

log = logging.getLogger(__name__)
T = TypeVar("T")


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's or a class's optional parameters."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def describe(value: Any) -> Any:
    """An option as plain values, with the name of its class in angle brackets for any other object."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if type(value).__module__ == "numpy" and not value.ndim:
        return value.item()
    return value if isinstance(value, str | int | float | None) else f"<{type(value).__name__}>"


class RecordsArguments:
    """A part that notes its constructor's arguments, so that a state is not loaded into one with others."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if (init := vars(cls).get("__init__")) is None:
            return
        signature = inspect.signature(init)

        @functools.wraps(init)
        def recording(self: Any, *arguments: Any, **keywords: Any) -> None:
            init(self, *arguments, **keywords)
            bound = signature.bind(self, *arguments, **keywords)
            bound.apply_defaults()
            noted: dict[str, Any] = {}
            for name, value in list(bound.arguments.items())[1:]:
                noted |= arguments_of(value) or {f"{name} of {cls.__name__}": describe(value)}
            vars(self)["_arguments"] = vars(self).get("_arguments", {}) | noted

        cls.__init__ = recording  # type: ignore[method-assign]


def arguments_of(part: object) -> dict[str, Any]:
    """What a part, and the parts given to it, were made with, under names such as "window of FTFWH"."""
    return dict(vars(part).get("_arguments", {})) if isinstance(part, RecordsArguments) else {}


class Options:
    """The user's options for one method. `settings` collects the value of each that some part takes."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.settings: dict[str, Any] = {}

    def get(self, name: str, default: Any) -> Any:
        """One option. None stands for the default."""
        value = self.given.get(name)
        if value is not None and isinstance(default, bool) and not isinstance(value, bool):
            raise OfuError(f"{name} must be true or false, not {value!r}.")
        self.settings[name] = default if value is None else value
        return self.settings[name]

    def make(
        self,
        part: Callable[..., T],
        *arguments: Any,
        prefix: str = "",
        defaults: Mapping[str, Any] | None = None,
        **fixed: Any,
    ) -> T:
        """Call `part`, filling each optional parameter not in `fixed` from the option `prefix + name`."""
        bound = inspect.signature(part).bind_partial(*arguments, **fixed).arguments
        wanted = {**defaults_of(part), **(defaults or {})}
        chosen = {name: self.get(prefix + name, value) for name, value in wanted.items() if name not in bound}
        return part(*arguments, **fixed, **chosen)

    def check_all_used(self, method: str, also_accepted: tuple[str, ...] = ()) -> None:
        for name in self.given:
            check_choice(
                f"{method} option", name, list(dict.fromkeys([*self.settings, *also_accepted, "lr"]))
            )
        if self.given.get("lr") is not None and "lr" not in self.settings:
            check_number("lr", self.given["lr"])
            log.warning(
                "%s has no use for lr, and runs without it. A feature update's rate is ssl_lr.", method
            )
