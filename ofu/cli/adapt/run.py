"""`ofu-adapt`: from a config to predictions, a summary and a checkpoint in `out`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from ofu import storage
from ofu.cli.adapt.keywords import engine_keywords
from ofu.cli.adapt.stream import check_stream, make_stream, protocol_of
from ofu.cli.config.adapt_keys import RECORDER_KEYS, register
from ofu.cli.config.unused_keys import warn_of_idle_keys, warn_of_idle_root
from ofu.cli.deployment import Deployment
from ofu.cli.outputs import check_out, clear_out, logging_to, make_trainer, shows_progress, write_json
from ofu.cli.program import Config, given, in_sweep, launch, overridden
from ofu.cli.table import closing_table
from ofu.drivers.loop.adaptation_loop import AdaptationLoop
from ofu.drivers.loop.csv_log import CsvLog
from ofu.drivers.loop.deployed import Deployed
from ofu.drivers.loop.progress import Progress
from ofu.drivers.loop.recorder import Recorder
from ofu.engine.engine import Engine
from ofu.engine.method import check_same
from ofu.engine.precision import Precision
from ofu.errors import NotNow, OfuError, one_line
from ofu.methods import make_method
from ofu.nn.models import is_import_path
from ofu.nn.weights import save_weights

log = logging.getLogger(__name__)
FILES = ("summary.json", "predictions.csv", "metrics.csv", "adapter.ckpt")
LIBRARIES = ("ofu", "torch", "torchvision", "lightning", "torchmetrics", "hydra-core", "numpy", "pillow")


def adapt(config: Config) -> None:
    out = Path(config["out"])
    resuming = check_out(config, FILES, "adapter.ckpt", foreign=("model.ckpt", "last.ckpt"))
    saved = _saved_run(out / "adapter.ckpt") if resuming else None
    check_stream(config["stream"], saved["run"]["protocol"] if saved else {})
    show_progress = shows_progress(config)
    trainer = _trainer(config)
    deployment = Deployment(config, "ckpt" in overridden(), saved)
    trained = deployment.trained
    engine = _engine(config, deployment, trainer)
    warn_of_idle_root(deployment.data_name)
    warn_of_idle_keys(config, engine.method.settings, trained.architecture["name"])
    stream = make_stream(config, deployment, resuming=saved is not None)
    module = Deployed(engine, trained.normalisation, bool(config["score_source"]) and stream.labelled)
    protocol = protocol_of(config, deployment)
    recorder = Recorder(
        out, engine, stream, trained.classes, protocol, **{key: config[key] for key in RECORDER_KEYS}
    )
    if saved:
        engine.load_state_dict(saved)
        check_same(saved["run"]["protocol"], protocol)
    else:
        _start(engine, deployment)
    export = _export_path(config)
    if export:  # A method that can never be exported says so before the stream.
        with suppress(NotNow):
            engine.export()

    # Nothing above has touched `out`, so a mistake there loses nothing.
    if saved:
        recorder.resume(saved["run"])
        CsvLog(out / "metrics.csv").drop_after(stream.position - 1)
        log.info("Resuming after %d batches, with %d to come.", stream.position, stream.remaining())
    elif config["resume"] and not in_sweep():
        log.warning("%s holds no run to resume, so this one starts anew.", out)
    clear_out(config, FILES[:1] if saved else (*FILES, "wandb-id.txt"))
    if show_progress:
        trainer.callbacks.append(Progress(recorder.scores))  # type: ignore[attr-defined]
    loop = AdaptationLoop(trainer, recorder)
    with _heeding_signals(loop, out), logging_to(config, "adapt", ["adapter.ckpt"]) as trainer.loggers:
        loop.adapt(module)
        if not loop.stopped_by:
            module.to(engine.precision.device)  # The Trainer moves it to the CPU when it ends.
            summary = _summary(config, recorder, trained.classes)
            write_json(summary, out / "summary.json")
    print(closing_table(summary), f"Results are in {out}", sep="\n")
    if export:  # Last, since auto may refuse once the images have shifted.
        save_weights(engine.export(), export)
        print(f"Exported the weights to {export}")


@contextmanager
def _heeding_signals(loop: AdaptationLoop, out: Path) -> Iterator[None]:
    """Exit if the loop was told to stop, even when its last save fails: a sweep would otherwise go on."""
    try:
        yield
        message = (
            f"Stopped after {loop.recorder.stream.position} batches. To go on, add resume=true out={out}"
        )
    except (OfuError, OSError) as error:
        if not loop.stopped_by:
            raise
        message = f"error: {one_line(error)}"
    if loop.stopped_by:
        print(message, file=sys.stderr)
        sys.exit(128 + loop.stopped_by)


def _saved_run(path: Path) -> dict[str, Any]:
    state = storage.read(path)
    storage.check_stamp(state, "adapter", path)
    if "run" not in state:
        raise OfuError(
            f"{path} was saved by ofu.Online and has no stream position. Open it with Online.load."
        )
    return state


def _trainer(config: Config) -> Trainer:
    options = {"devices": 1, **given(config["trainer"]), "enable_progress_bar": False}
    trainer = make_trainer({**config, "trainer": options}, logger=False)
    if trainer.world_size > 1 or trainer.strategy.launcher is not None:
        raise OfuError(
            "adapt.py runs on one device: DDP would split the stream among models that drift apart."
        )
    return trainer


def _engine(config: Config, deployment: Deployment, trainer: Trainer) -> Engine:
    trained, device = deployment.trained, trainer.strategy.root_device
    keywords = engine_keywords(config, deployment, device)
    method, setup = make_method(config["method"]["name"], keywords, oracles=deployment.stream_path is None)
    model = trainer.precision_plugin.convert_module(trained.model).to(device)
    # Code that we do not know may call view() on its activations, which needs the usual layout.
    if not is_import_path(trained.architecture["name"]):
        model.to(memory_format=torch.channels_last)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return Engine(model, method, setup, Precision(trainer.precision, device, scaler))


def _start(engine: Engine, deployment: Deployment) -> None:
    engine.start_from_source()
    geometry = deployment.trained.geometry
    engine.predict(torch.empty(0, geometry.channels, *(geometry.size or ())))


def _export_path(config: Config) -> Path | None:
    if config["export"] is None:
        return None
    path = Path(str(config["export"])).expanduser()
    if path.suffix not in (".safetensors", ".pt", ".pth"):
        raise OfuError(f"export must name a .safetensors, .pt or .pth file, not {path}.")
    weights = config["model"]["weights"]
    if path.exists() and (
        not (config["resume"] or config["overwrite"])
        or (weights and path.samefile(Path(weights).expanduser()))
    ):
        raise OfuError(
            f"{path} exists. Export to another file; overwrite=true replaces any but the model's own."
        )
    return path


def _summary(config: Config, recorder: Recorder, classes: list[str]) -> dict[str, Any]:
    engine = recorder.engine
    return {
        **storage.stamp("summary"),
        **recorder.summary(),
        "classes": classes,
        "source_prior": engine.context.source_prior.tolist(),
        "method": {"name": engine.method.name, **engine.method.settings},
        "protocol": recorder.protocol,
        "config": {**config, "trainer": given(config["trainer"])},
        "device": str(engine.precision.device),
        "precision": engine.precision.name,
        "weights_sha256": engine.context.weights_digest,
        "versions": {"python": sys.version.split()[0], **{name: version(name) for name in LIBRARIES}},
    }


def main() -> None:
    register()
    launch("adapt", adapt, "summary.json")
