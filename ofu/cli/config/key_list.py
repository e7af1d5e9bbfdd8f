"""A program's keys with their defaults and descriptions, read from files so that nothing heavy is imported.

`keys.json` is written by `python -m ofu.cli.config.generate`, and the descriptions in `help/` by hand.
Neither decides anything in a run, which takes its keys and defaults from the code.
"""

import json
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).resolve().parent
_PACKAGE = HERE.parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""In a wheel it lies inside the package."""
Row = tuple[str, str, str]
"""A key, its default as one would type it, and its description."""

_FLAGS = (
    "-m runs every combination of comma-separated values, as in -m seed=0,1,2. --cfg job prints the settings "
    "without running, and --hydra-help covers sweeps and launchers."
)


class KeyList:
    def __init__(self, program: str) -> None:
        self.program = program
        listed = json.loads((HERE / "keys.json").read_text(encoding="utf-8")).get(program, {})
        self.defaults: dict[str, Any] = listed.get("defaults", {})
        self.choices: dict[str, list[str]] = listed.get("choices", {})
        self.options: dict[str, dict[str, dict[str, Any]]] = listed.get("options", {})
        """For `method` and `shift`: each choice's own options, with their defaults."""
        own, common = _help_file(program), _help_file("common")
        self.about: str = own["about"]
        self.examples: dict[str, str] = own["examples"]
        self.option_lines: dict[str, dict[str, str]] = common["options"]
        self.headings: dict[str, dict[str, str]] = own["keys"]
        described = {key for lines in self.headings.values() for key in lines}
        for heading, lines in common["keys"].items():
            if rest := {k: line for k, line in lines.items() if k in self.defaults and k not in described}:
                self.headings[heading] = self.headings.get(heading, {}) | rest

    def names(self) -> list[str]:
        """Every key but the options of a method or a shift."""
        return list(dict.fromkeys([*self.defaults, *(k for lines in self.headings.values() for k in lines)]))

    def rows(self, heading: str) -> Iterator[Row]:
        for key, line in self.headings[heading].items():
            choices = f" One of: {', '.join(self.choices[key])}." if key in self.choices else ""
            yield key, _as_typed(self.defaults.get(key)), line + choices

    def option_rows(self, group: str, choice: str) -> Iterator[Row]:
        """A line is looked up as `tent.lr`, and then as `lr`."""
        lines = self.option_lines[group]
        for name, default in self.options[group].get(choice, {}).items():
            line = lines.get(f"{choice}.{name}") or lines.get(name) or f"An option of {choice}."
            yield f"{group}.{name}", _as_typed(default), line

    def help(self, typed: Sequence[str]) -> str:
        """The options shown are those of the method and the shift that `typed` names."""
        width = max(100, shutil.get_terminal_size((140, 24)).columns)
        lines = [textwrap.fill(self.about, width), "", f"Usage: ofu-{self.program} [key=value ...]", ""]
        lines += ["Examples", *(f"  # {why}\n  {command}" for why, command in self.examples.items())]
        chosen = self.defaults | dict(item.split("=", 1) for item in typed if "=" in item)
        for heading, described in self.headings.items():
            rows = list(self.rows(heading))
            for group in self.options.keys() & described.keys():
                rows += self.option_rows(group, chosen[group])
            lines += ["", heading, *(_help_line(row, width) for row in rows)]
        return "\n".join([*lines, "", textwrap.fill(_FLAGS, width)])


def _help_file(name: str) -> dict[str, Any]:
    text = (HERE / "help" / f"{name}.yaml").read_text(encoding="utf-8")
    return yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))


def _as_typed(default: Any) -> str:
    """Empty where the code decides."""
    if default is None or default == {}:
        return ""
    return default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))


def _help_line(row: Row, width: int) -> str:
    key, default, line = row
    start = f"  {key}={default}" if default else f"  {key}"
    return textwrap.fill(line, width, initial_indent=f"{start:32}  ", subsequent_indent=" " * 34)
