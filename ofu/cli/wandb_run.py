"""One W&B run for one job."""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import wandb
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ofu.cli.program import Config, given
from ofu.errors import OfuError


@contextmanager
def wandb_run(config: Config, job: str, artifacts: Sequence[str]) -> Iterator[WandbLogger]:
    """A resumed job goes on in the same run. The run is finished here, or a sweep's next job would join it."""
    options, out = config["logger"], Path(config["out"])
    if rank_zero_only.rank != 0:
        yield WandbLogger()
        return
    id_file = out / "wandb-id.txt"
    out.mkdir(parents=True, exist_ok=True)
    run_id = id_file.read_text().strip() if id_file.exists() else uuid.uuid4().hex[:12]
    try:
        run = wandb.init(
            project=options["project"],
            entity=options["entity"],
            group=options["group"],
            name=out.name,
            job_type=job,
            id=run_id,
            resume="allow",
            dir=out,
            mode="offline" if options["offline"] else None,
            config={**config, "trainer": given(config["trainer"])},
        )
    except wandb.Error as error:
        raise OfuError(
            f"W&B did not start ({error}). Run `wandb login`, or add logger.offline=true."
        ) from error
    id_file.write_text(run_id)
    run.define_metric("*", step_metric="trainer/global_step")
    failed = True
    try:
        yield WandbLogger(experiment=run)
        if (out / "summary.json").exists():
            summary = json.loads((out / "summary.json").read_text())
            run.summary.update(
                {key: value for key, value in summary.items() if isinstance(value, int | float)}
            )
        for name in artifacts if options["artifacts"] else ():
            run.log_artifact(str(out / name), name=f"{job}-{run_id}", type="model")
        failed = False
    finally:
        run.finish(exit_code=int(failed))
