"""What adapt.py works on: a model from train.py or from outside, and its source data if there is any."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ofu.cli.config.model_options import architecture_in, load_given_weights
from ofu.cli.program import Config
from ofu.data.catalog import load_corpus
from ofu.data.folder import class_names, usual_size
from ofu.data.sets import Geometry
from ofu.data.splits import Splits, split, split_for_outside_model
from ofu.errors import OfuError, check_number
from ofu.inputs.classes import distinct
from ofu.limits import MAX_CLASSES, check_limit
from ofu.nn.normalise import Normalisation
from ofu.seeding import seeded
from ofu.trained import Trained, assemble, load_model

log = logging.getLogger(__name__)
FROM_CHECKPOINT = ("mean", "std", "size", "classes", "head", "source_prior")


class Deployment:
    """The source data is opened only when something asks for it: a resumed or source-free run needs none."""

    def __init__(self, config: Config, ckpt_given: bool, saved: dict[str, Any] | None) -> None:
        model, data = config["model"], config["data"]
        self.stream_path = (
            None if config["stream"]["path"] is None else Path(str(config["stream"]["path"])).expanduser()
        )
        self.outside = model["weights"] is not None or (model["name"] is not None and not ckpt_given)
        self.data_name, self.data_root = data["name"], data["root"]
        if self.outside:
            if ckpt_given:
                raise OfuError(
                    "Give either ckpt=, a model from train.py, or model= with model.weights=, not both."
                )
            self.data_name = self.data_name or ("folder" if self.data_root is not None else None)
            if saved and not (self.data_root is not None and Path(str(self.data_root)).expanduser().exists()):
                model = model | {
                    "classes": model["classes"] or saved["identity"]["classes"],
                    "size": model["size"]
                    or data["size"]
                    or saved["run"]["protocol"]["preprocessing"]["size"],
                }
            self.trained = self._outside_model(model, data)
            return
        if fixed := [key for key in FROM_CHECKPOINT if model[key] is not None]:
            raise OfuError(
                f"model.{fixed[0]} comes from the checkpoint. It is set only with model= and model.weights=."
            )
        path = Path(str(config["ckpt"])).expanduser()
        if not path.exists():
            advice = "Repeat the run's first command" if saved else "Run train.py (ofu-train) first"
            raise OfuError(f"{path} does not exist. {advice}, or give ckpt=, or model= and model.weights=.")
        self.trained = load_model(path / "model.ckpt" if path.is_dir() else path, trust=model["name"])
        self.classes: list[str] | None = self.trained.classes
        self.geometry = self.trained.geometry
        if self.data_name is None:
            self.data_name = self.trained.data["name"]
            self.data_root = self.trained.data["root"] if self.data_root is None else self.data_root

    @cached_property
    def splits(self) -> Splits:
        if self.data_name is None or self.data_root is None:
            raise OfuError(
                "Give data.root=, a labelled folder; or stream.path= with a method that needs no source data."
            )
        corpus = load_corpus(self.data_name, str(self.data_root), self.geometry, self.classes)
        if self.outside or "train" not in corpus.parts:
            return split_for_outside_model(corpus, need_test=self.stream_path is None)
        return split(corpus, record=self.trained.split)

    def _outside_model(self, options: Config, data: Config) -> Trained:
        if options["name"] is None:
            raise OfuError("model.weights needs its architecture: give model= or model.name=.")
        if options["weights"] is None and not {"pretrained", "weights"} & set(options["args"]):
            raise OfuError(f"Give model.weights=, the file with the weights of {options['name']}.")
        self.geometry = Geometry.of(options["size"] or data["size"], data["channels"], options["crop"])
        self.classes = _classes(options["classes"])
        normalisation = Normalisation(options["mean"], options["std"])
        normalisation.check(self.geometry.channels)
        if options["mean"] is None and options["std"] is None:
            log.warning("With no model.mean and model.std, the model gets pixels in [0, 1].")
        if self.classes is None or self.geometry.size is None:
            self._learn_shape()
        assert self.classes is not None
        architecture = architecture_in(options)
        with seeded("outside model"):
            model = assemble(architecture, len(self.classes), self.geometry.channels)
        if options["weights"] is not None:
            load_given_weights(model, options)
        return Trained(
            model.eval(),
            architecture,
            self.classes,
            self.geometry,
            normalisation,
            options["head"],
            options["source_prior"],
        )

    def _learn_shape(self) -> None:
        """Take the class names and image size that were not given from the data, or else from the stream."""
        if self.data_name is not None or self.stream_path is None:
            self.classes, self.geometry = self.splits.classes, self.splits.geometry
            return
        if self.classes is None:
            try:
                self.classes = class_names(self.stream_path)
            except OfuError as error:
                raise OfuError(f"Give model.classes= or data.root=, for the class names. {error}") from error
            log.warning(
                "The folders in %s, from %r to %r, are taken as the classes and as the images' labels. "
                "If they are not classes, give model.classes=.",
                *(self.stream_path, self.classes[0], self.classes[-1]),
            )
        self.geometry = replace(self.geometry, size=self.geometry.size or usual_size(self.stream_path))


def _classes(given: Any) -> list[str] | None:
    if given is None:
        return None
    if isinstance(given, str):
        try:
            lines = Path(given).expanduser().read_text(encoding="utf-8-sig").strip().splitlines()
        except UnicodeDecodeError as error:
            raise OfuError(f"{given} is not UTF-8 text. Save it as UTF-8, with one class a line.") from error
        given = [line.strip() for line in lines]
    elif not isinstance(given, list):
        check_number("model.classes", given, 2, whole=True)
        check_limit("The number of classes", given, MAX_CLASSES)
        given = range(given)
    names = [str(name) for name in given]
    check_limit("The number of classes", len(names), MAX_CLASSES)
    if len(names) < 2 or "" in names:
        raise OfuError(
            "model.classes needs at least two names, one a line in a file, with no blank among them."
        )
    return distinct(names)
