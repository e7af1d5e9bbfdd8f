"""Sweeps: a folder a job, skipping, resuming, failures, signals and launchers."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock
from hydra.core.override_parser.overrides_parser import OverridesParser

from ofu.cli.adapt import run as adapt_program
from ofu.cli.sweep.grid import expand
from ofu.cli.sweep.job import file_digest, fingerprint, label
from ofu.drivers.loop.recorder import Recorder
from programs import attempt, refused, run, summary

QUIET = "trainer.enable_progress_bar=false"


@pytest.fixture
def grid(toy_ckpt, tmp_path):
    return ["adapt", "-m", f"ckpt={toy_ckpt}", f"out={tmp_path / 'grid'}", "stream.steps=6", QUIET]


def finished(tmp_path, result="summary.json"):
    """Each finished job's folder, less its hash, with the time at which it finished."""
    return {p.parent.name[:-11]: p.stat().st_mtime_ns for p in tmp_path.glob(f"grid/*/{result}")}


def test_each_job_is_the_single_run_and_is_done_once(grid, tmp_path):
    run(*grid, "method=fth", "seed=0,1")
    before = finished(tmp_path)
    stem = "fth_ckpt-" + Path(grid[2]).parent.name + "_steps-6_seed-"
    assert sorted(before) == [f"{stem}0", f"{stem}1"]
    run("adapt", grid[2], *grid[4:], "method=fth", "seed=1", f"out={tmp_path / 'single'}")
    (job,) = tmp_path.glob("grid/*seed-1_*")
    assert (job / "predictions.csv").read_text() == (tmp_path / "single/predictions.csv").read_text()

    # Spelt another way, these are the same two jobs.
    again = run(*grid, "seed=1,0", "method=fth", "shift=sinusoidal", "checkpoint_every=2")
    assert "0 ran, 2 skipped" in again.out
    assert finished(tmp_path) == before
    assert "1 ran, 0 skipped" in run(*grid, "method=fth", "seed=1", "overwrite=true").out


def test_an_option_may_be_one_that_only_the_swept_methods_have(grid, tmp_path):
    run(*grid, "method=tent,note", "method.lr=1e-5")
    methods = [summary(path.parent)["method"] for path in tmp_path.glob("grid/*/summary.json")]
    assert {method["name"]: method["lr"] for method in methods} == {"tent": 1e-5, "note": 1e-5}


def test_settings_and_weights_tell_jobs_apart(tmp_path):
    def mark(**changes):
        config = {"ckpt": str(tmp_path / "a"), "method": {"name": "fth", "floor": 0.04}, "out": "x"}
        return fingerprint(config | changes, file_digest)

    for name in "ab":
        (tmp_path / name).write_text("weights")
    first = mark()
    assert first == mark(ckpt=str(tmp_path / "b"), out="y", added_in_a_later_release=None)
    assert len({first, mark(method={"name": "fth", "floor": 0.05}), mark(tau=0), mark(guard=False)}) == 4
    (tmp_path / "a").write_text("retrained")
    assert mark() != first


def test_names_stay_short_and_plain():
    point = {"seed": "2", "corruption.severity": "3", "ssl": "none", "method": "fth", "out": "x"}
    assert label(point) == "fth_no-ssl_severity-3_seed-2"
    assert label({"ckpt": "'" + "/deep" * 200 + "/é b=c/model.ckpt'"}) == "ckpt-b-c"
    assert len(label({f"+key{i}": "v" * 300 for i in range(50)} | {"seed": "1"})) < 100
    assert label({}) == "default"


def test_the_command_line_narrows_or_replaces_a_presets_values():
    def jobs(*asked):
        axes = {"methods": ["method=fth,rogd ssl=none,moco", "method=auto"], "seeds": ["seed=0"]}
        return [" ".join(point.values()) for point in expand(axes, asked, OverridesParser.create())]

    assert jobs() == ["fth none 0", "fth moco 0", "rogd none 0", "rogd moco 0", "auto 0"]
    assert jobs("ssl=moco") == ["fth moco 0", "rogd moco 0", "auto 0"]
    assert jobs("method=auto", "seed=range(2)", "tau=5") == ["auto 0 5", "auto 1 5"]
    assert jobs("method=fth,auto", "ssl=entropy") == ["fth entropy 0", "fth entropy 0", "auto 0"]


def test_failed_jobs_lose_no_other(grid, tmp_path, monkeypatch):
    make_stream = adapt_program.make_stream

    def faulty(config, *rest, **more):
        return 1 / 0 if config["seed"] == 1 else make_stream(config, *rest, **more)

    with monkeypatch.context() as patch:
        patch.setattr(adapt_program, "make_stream", faulty)
        result = attempt(*grid, "method=fth", "seed=-1,1,2")
    errors = sorted(tmp_path.glob("grid/*/error.txt"), key=lambda path: "ZeroDivision" in path.read_text())
    failed = [path.parent for path in errors]
    assert result.code == 1
    assert result.err.splitlines()[-1] == f"error: 2 of 3 jobs failed: {failed[0].name}, {failed[1].name}"
    assert f"{failed[0].name}: seed must be" in result.err
    assert "ZeroDivisionError" in (failed[1] / "error.txt").read_text().splitlines()[-1]
    assert "1 ran, 1 skipped" in run(*grid, "method=fth", "seed=1,2").out
    assert not (failed[1] / "error.txt").exists()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("method=fth,nope", "method=nope"),
        ("sead=0,1", "sead"),
        ("out=a,b", "one value of out"),
        ("seed=interval(0,1)", "list its values"),
    ],
)
def test_a_mistake_is_refused_before_any_job(grid, tmp_path, monkeypatch, mistake, words):
    monkeypatch.chdir(tmp_path)
    assert words in refused(*grid, mistake)
    assert not list(tmp_path.iterdir())


def test_sigterm_stops_the_sweep_and_the_same_command_goes_on(grid, tmp_path, monkeypatch):
    record = Recorder.record

    def interrupted(self, outcome):
        record(self, outcome)
        if outcome.batch.step == 2:
            signal.raise_signal(signal.SIGTERM)

    arguments = [*grid, "method=flhftl", "seed=0,1"]
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "record", interrupted)
        assert attempt(*arguments).code == 143
    (job,) = tmp_path.glob("grid/flhftl*")
    assert not finished(tmp_path)

    with FileLock(job / ".lock"):
        assert "Another sweep is running it" in attempt(*arguments).err
    steps = []
    monkeypatch.setattr(Recorder, "record", lambda s, o: (steps.append(o.batch.step), record(s, o)))
    run(*arguments)
    assert steps == [3, 4, 5]
    resumed = (job / "predictions.csv").read_text()
    run(*arguments[:-1], "seed=0", "overwrite=true")
    assert (job / "predictions.csv").read_text() == resumed


def test_sigterm_stops_the_sweep_even_if_the_last_save_fails(grid, tmp_path, monkeypatch):
    def full_disk(self):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Recorder, "record", lambda self, outcome: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(Recorder, "close", full_disk)
    result = attempt(*grid, "method=fth", "seed=0,1")
    assert result.code == 143
    assert "No space left" in result.err and "Stopped after" not in result.err
    assert len(list(tmp_path.glob("grid/fth*"))) == 1


def test_training_sweeps_and_their_models_can_be_swept(toy_folder, tmp_path):
    training = ["train", "-m", "data=folder", f"data.root={toy_folder}", "model.width=2", "ssl=none", QUIET]
    training += ["trainer.max_epochs=1", f"out={tmp_path / 'grid'}", "seed=0,1"]
    run(*training)
    assert "0 ran, 2 skipped" in run(*training).out
    assert "one device" in attempt(*training[:-1], "trainer.devices=2").err

    # The two paths differ only far from their ends.
    ckpts = [tmp_path / side / ("long" * 50) / "model.ckpt" for side in "ab"]
    for trained, ckpt in zip(tmp_path.glob("grid/*/model.ckpt"), ckpts, strict=True):
        ckpt.parent.mkdir(parents=True)
        shutil.copy(trained, ckpt)
    options = ["method=source", "stream.steps=1", "export=adapted.pt", f"out={tmp_path / 'adapted'}", QUIET]
    run("adapt", "-m", f"ckpt={ckpts[0]},{ckpts[1]}", *options)
    jobs = [path.parent for path in tmp_path.glob("adapted/*/adapted.pt")]
    assert len({summary(job)["weights_sha256"] for job in jobs}) == 2


@pytest.mark.parametrize(
    ("plugin", "launcher"),
    [
        ("joblib", ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]),
        ("submitit", ["hydra/launcher=submitit_local"]),
    ],
)
def test_launchers_run_jobs_in_other_processes(grid, tmp_path, monkeypatch, plugin, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher")
    monkeypatch.setattr(adapt_program, "make_stream", None)  # No job could run in this process.
    result = attempt(*grid, *launcher, "method=ftfwh", "method.window=0,2", "shift=square")
    assert result.code == 1
    assert "window must be" in result.err
    assert "1 of 2 jobs failed" in result.err.splitlines()[-1]
    (job,) = [path.parent for path in tmp_path.glob("grid/*/summary.json")]
    assert (summary(job)["method"]["window"], summary(job)["samples"]) == (2, 60)
    assert "method.window=2" in json.loads((job / "job.json").read_text())["overrides"]
