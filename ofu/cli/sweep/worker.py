"""What a launcher runs for each job of a sweep, in this process, in another, or on another machine."""

import contextlib
import os
import signal
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ofu.cli.lock import FolderInUse, locked
from ofu.cli.sweep.job import Job
from ofu.errors import OfuError, one_line

STOPPED = "It was stopped."


class Worker:
    """Runs a job as a plain run in its own folder. It returns why the job failed, so others go on."""

    POLL_SECONDS = 1

    def __init__(self, task: Callable[[DictConfig], Any], jobs: Sequence[Job], sweep: Path) -> None:
        self.task, self.jobs, self.sweep = task, jobs, sweep
        self.parent, self.token = os.getpid(), uuid.uuid4().hex

    def __call__(self, config: DictConfig) -> str | None:
        number = HydraConfig.get().job.num
        job = self.jobs[number]
        if self._told_to_stop():
            return STOPPED
        print(f"[{number + 1}/{len(self.jobs)}] {job.folder.name}", file=sys.stderr)
        try:
            self._settle(config, job)
            with locked(job.folder), exiting_on_sigterm(), self._watching():
                # Another sweep may have finished it since this one began.
                if config.overwrite or not job.finished():
                    if config.overwrite is True and job.begun_by(self.token):  # It has been requeued.
                        config.overwrite, config.resume = False, True
                    job.run(lambda: self.task(config), config.overwrite, self.token)
        except SystemExit:
            # submitit runs a job again only if it ends with no result, and it ends one by raising this.
            requeued = "SUBMITIT_EXECUTOR" in os.environ and not self._told_to_stop()
            if os.getpid() == self.parent or requeued:
                raise
            return STOPPED
        except FolderInUse:
            reason = "Another sweep is running it."
        except (OfuError, OSError) as error:
            reason = one_line(error)
        except Exception as error:
            traceback.print_exc()
            reason = one_line(f"{type(error).__name__}: {error}")
        else:
            return None
        print(f"failed: {reason}", file=sys.stderr)
        return reason

    def _settle(self, config: DictConfig, job: Job) -> None:
        config.out = str(job.folder)
        if isinstance(config.overwrite, bool):
            config.resume = not config.overwrite
        if config.get("export"):
            config.export = str(job.folder / Path(str(config.export)).name)
        if config.logger.get("group", "") is None:
            config.logger.group = self.sweep.resolve().name
        # Lightning starts each DDP process by repeating the command, which here is the whole sweep.
        devices = config.trainer.devices
        if devices is None:
            config.trainer.devices = 1
        elif devices != 1 and not (isinstance(devices, Sequence) and len(devices) == 1):
            raise OfuError("A job in a sweep runs on one device. Spread the jobs with a launcher.")

    def stop_all(self) -> None:
        """Signals do not reach a cluster's jobs, but the sweep's folder does."""
        (self.sweep / ".stopped").write_text(self.token)

    def _told_to_stop(self) -> bool:
        with contextlib.suppress(OSError):
            return (self.sweep / ".stopped").read_text() == self.token
        return False

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(self.POLL_SECONDS):
                if self._told_to_stop():
                    return signal.raise_signal(signal.SIGTERM)
            return None

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, wherever no loop has its own way to stop."""

    def leave(number: int, frame: Any) -> NoReturn:
        sys.exit(128 + number)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, leave))
        yield
