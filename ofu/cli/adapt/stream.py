"""The stream that adapt.py's config describes."""

from pathlib import Path
from typing import Any

import torch

from ofu.cli.config.adapt_keys import without_name
from ofu.cli.deployment import Deployment
from ofu.cli.program import Config
from ofu.errors import OfuError, check_choice, check_number
from ofu.inputs.setup import Setup
from ofu.limits import MAX_BATCH, MAX_BATCH_VALUES, check_limit
from ofu.streams.batch import Stream
from ofu.streams.files import FileStream
from ofu.streams.shifts import SHIFTS
from ofu.streams.simulated import Corruptions, OfficialPool, Pool, SimulatedStream


def check_stream(stream: Config, saved: dict[str, Any]) -> None:
    """Check the stream's numbers and fill in its lengths. A resumed run keeps the pace it had."""
    check_number("stream.batch_size", stream["batch_size"], 1, whole=True)
    check_limit("stream.batch_size", stream["batch_size"], MAX_BATCH)
    check_choice("stream.split", stream["split"], ("test", "val"))
    for key in ("steps", "horizon"):
        if stream[key] is not None:
            check_number(f"stream.{key}", stream[key], 1, whole=True)
    simulated = stream["path"] is None
    stream["horizon"] = (
        stream["horizon"] or saved.get("stream.horizon") or (simulated and stream["steps"]) or Setup.horizon
    )
    if simulated:
        stream["steps"] = stream["steps"] or stream["horizon"]


def make_stream(config: Config, deployment: Deployment, resuming: bool) -> Stream:
    trained, options = deployment.trained, config["stream"]
    shape = (trained.geometry.channels, *(trained.geometry.size or ()))
    check_limit(
        "The number of values in a batch", options["batch_size"] * torch.Size(shape).numel(), MAX_BATCH_VALUES
    )
    settings = dict(config["corruption"])
    official = settings.pop("root")
    corruptions = Corruptions(**settings)
    common = {"steps": options["steps"], "batch_size": options["batch_size"], "seed": config["seed"]}
    if deployment.stream_path is not None:
        files = FileStream(deployment.stream_path, trained.classes, trained.geometry, corruptions, **common)
        if not files.files and not resuming:
            raise OfuError(f"{deployment.stream_path} holds no images.")
        return files
    pool: Pool
    if official is None:
        pool = Pool(getattr(deployment.splits, options["split"]), corruptions)
    else:
        pool = OfficialPool(Path(str(official)).expanduser(), corruptions)
        classes = int(pool.labels.max()) + 1
        if shape != (3, 32, 32) or classes != len(trained.classes):
            raise OfuError(f"The model does not take {official}: 32 px RGB images of {classes} classes.")
    prior = Setup(
        source_prior=[1] * len(trained.classes) if trained.source_prior is None else trained.source_prior
    ).prior
    assert prior is not None
    shift = SHIFTS[config["shift"]["name"]](**without_name(config["shift"]))
    return SimulatedStream(
        pool, shift, prior, horizon=options["horizon"], reset=bool(options["reset"]), **common
    )


def protocol_of(config: Config, deployment: Deployment) -> dict[str, Any]:
    """What decides which images the model sees. Runs are comparable, and resumable, where this agrees."""
    stream, simulated = config["stream"], deployment.stream_path is None
    protocol = {
        "stream": "simulated" if simulated else "files",
        "stream.horizon": stream["horizon"],
        "preprocessing": deployment.trained.preprocessing(),
        "corruption": config["corruption"],
    }
    if simulated:
        protocol |= {f"stream.{key}": stream[key] for key in ("batch_size", "reset", "split")}
        protocol |= {"shift": config["shift"], "data": deployment.data_name}
    return protocol
