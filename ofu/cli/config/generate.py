"""`python -m ofu.cli.config.generate` writes `keys.json` and docs/keys.md from the code and the configs."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from ofu.cli.config import adapt_keys
from ofu.cli.config.key_list import CONF, HERE, KeyList, Row
from ofu.cli.serve import keys as serve_keys
from ofu.cli.train import run as train
from ofu.data.corruptions import NAMES
from ofu.methods import RECIPES
from ofu.options import defaults_of
from ofu.streams.shifts import SHIFTS

PROGRAMS = [name for name in ("adapt", "train", "serve") if (CONF / f"{name}.yaml").exists()]
_INTRODUCTION = """# Config keys

Every key of the commands, as `--help` lists them. Where no default is shown, the code decides.
A path or a name needs only the shell's quoting; `null` unsets it. This page is written by
`python -m ofu.cli.config.generate`, from the code and from the descriptions in `ofu/cli/config/help/`.
"""


def listing() -> dict[str, Any]:
    """The content of `keys.json`."""
    serve_keys.register()  # With adapt's.
    train.register()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return {program: _listing_of(program) for program in PROGRAMS}


def _listing_of(program: str) -> dict[str, Any]:
    composed = compose(program, return_hydra_config=True)
    groups = {name: choice for name, choice in composed.hydra.runtime.choices.items() if "/" not in name}
    plain: Any = OmegaConf.to_container(compose(program, ["logger=wandb"] if "logger" in groups else []))
    defaults = dict(_flattened(plain)) | groups
    defaults |= {f"{name}.name": None for name in groups if f"{name}.name" in defaults}
    options = {
        "method": {name: adapt_keys.own_options(name) for name in RECIPES},
        "shift": {name: defaults_of(shift) for name, shift in SHIFTS.items()},
    }
    options = {group: choices for group, choices in options.items() if group in groups}
    choices = {name: sorted(path.stem for path in (CONF / name).glob("*.yaml")) for name in groups}
    choices |= {group: list(names) for group, names in options.items()}
    choices |= {"corruption": ["none", "all", *NAMES]}
    return {
        "defaults": {key: value for key, value in defaults.items() if key.rpartition(".")[0] not in options},
        "choices": {n: choices[n] for n in groups if choices[n] and n not in ("model", "experiment")},
        "options": options,
    }


def _flattened(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def page() -> str:
    """The content of docs/keys.md. What the programs share is written out once."""
    lines = [_INTRODUCTION]
    shown: dict[Row, str] = {}
    for keys in map(KeyList, PROGRAMS):
        lines.append(f"## ofu-{keys.program}\n\n{keys.about}\n")
        for heading in keys.headings:
            rows = list(keys.rows(heading))
            if new := [row for row in rows if row not in shown]:
                again = " The other keys under this heading are as above." * (len(new) < len(rows))
                lines += [f"### {heading}\n", *([again.strip() + "\n"] if again else []), _table(new)]
            else:
                lines.append(f"### {heading}\n\nAs for ofu-{shown[rows[0]]}.\n")
            shown |= dict.fromkeys(new, keys.program)
    keys = KeyList("adapt")
    for group, choices in keys.options.items():
        takers: dict[Row, list[str]] = {}
        for choice in choices:
            for row in keys.option_rows(group, choice):
                takers.setdefault(row, []).append(f"`{choice}`")
        rows = [(key, value, f"{', '.join(who)}: {line}") for (key, value, line), who in takers.items()]
        lines += [f"## Options of each {group}\n", _table(sorted(rows))]
    return "\n".join(lines)


def _table(rows: Iterable[Row]) -> str:
    escaped = str.maketrans({"<": "&lt;", "|": "&#124;", "*": "\\*"})
    cells = (
        f"| `{key}` | {value and f'`{value}`'} | {line.translate(escaped)} |\n" for key, value, line in rows
    )
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(cells)


if __name__ == "__main__":
    (HERE / "keys.json").write_text(json.dumps(listing(), indent=1) + "\n", encoding="utf-8")
    (CONF.parent / "docs" / "keys.md").write_text(page(), encoding="utf-8")
