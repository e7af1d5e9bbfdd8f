"""A job within a sweep: its own subfolder, skipped when finished, and picked up where it stopped."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

NOT_IN_NAME = ("out", "resume", "overwrite", "logger", "hydra", "experiment", "progress")


def job_name(overrides: list[str]) -> str:
    """The same for the same settings, in whichever sweep and order they are given."""
    items = [item.lstrip("+") for item in overrides]
    kept = sorted(item for item in items if re.split(r"[.=/]", item)[0] not in NOT_IN_NAME)
    return re.sub(r"[^\w.,=+-]", "_", ",".join(kept)) or "default"


def run_job(job: Callable[[dict[str, Any]], None], config: dict[str, Any], result: str) -> None:
    sweep = Path(config["out"])
    out = sweep / job_name(list(HydraConfig.get().overrides.task))
    if (out / result).exists() and not config["overwrite"]:
        print(f"{out.name}: finished already", file=sys.stderr)
        return
    print(f"{out.name}:", file=sys.stderr)
    if "group" in config["logger"]:
        config["logger"]["group"] = config["logger"]["group"] or sweep.name
    job({**config, "out": str(out), "resume": not config["overwrite"]})
