"""What is answered before torch loads: help, misspelt keys, missing paths and Ctrl-C."""

import json
import signal
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from ofu.cli.config import generate
from ofu.cli.config.arguments import for_hydra
from ofu.cli.config.key_list import CONF, HERE, KeyList
from ofu.cli.config.typed_checks import check_typed
from programs import ROOT, run

REGENERATE = "Run: python -m ofu.cli.config.generate"
WATCHED = """
import atexit, runpy, sys
atexit.register(lambda: print("loaded:", *sorted({"torch", "hydra", "numpy"} & set(sys.modules))))
sys.argv[:] = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("adapt.py --help", 0, "stream.batch_size=10"),
        ("adapt.py method=flhftl -h", 0, "method.alpha=3.0"),
        ("train.py --help", 0, "fit.lr=0.1"),
        ("adapt.py metod=fth", 2, "Did you mean 'method'?"),
        ("adapt.py -m seed=0,1 stream.pth=x", 2, "Did you mean 'path'?"),
        ("adapt.py method=flhft", 2, "Did you mean 'flhftl'?"),
        ("adapt.py method=tent method.window=3", 2, "tent takes"),
        ("train.py max_epochs=3", 2, "Did you mean 'trainer.max_epochs'?"),
        ("adapt.py", 2, "Run train.py"),
        ("adapt.py ckpt=café.ckpt", 2, "café.ckpt does not exist"),
        ("adapt.py ckpt={ckpt} stream.path=2025.10 experiment=compare", 2, "2025.10 does not exist"),
        ("adapt.py ckpt={ckpt} data.root=gone", 2, "gone does not exist"),
        ("train.py data=folder data.root=gone", 2, "gone does not exist"),
        ("ofu/cli/serve/__main__.py ckpt={ckpt} data.root=gone", 2, "gone does not exist"),
    ],
)
def test_the_answer_needs_no_heavy_import(command, status, words, toy_ckpt, tmp_path):
    script, *arguments = command.format(ckpt=toy_ckpt).split()
    words_of = [sys.executable, "-c", WATCHED, ROOT / script, *arguments]
    done = subprocess.run(words_of, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (status, "loaded:")
    assert words in (done.stderr if status else done.stdout)
    assert done.stderr.count("\n") == bool(status)


@pytest.mark.parametrize(
    "typed",
    [
        "adapt ckpt=. data.root=gone resume=true",
        "serve ckpt=. data.root=gone out=.",
        "adapt model=small data=cifar10 data.root=to-be-downloaded +model.args.width=2 model.classes=[a,b]",
        "adapt experiment=ols_clean size=small models=gone dataset=cifar10 method.floor=0.1",
        "adapt -m method=tent,note method.lr=1 ckpt=a,b hydra/launcher=joblib hydra.launcher.n_jobs=2",
        "adapt ckpt=${oc.env:MODEL} stream={steps:3} stream.path=null ~export",
        "adapt logger=wandb logger.offline=true ckpt=.",
        "adapt --config-dir mine own_key=1",
        "train data=cifar10 data.root=to-be-downloaded model.width=4",
    ],
)
def test_what_may_be_right_is_left_to_the_program(typed):
    program, *arguments = typed.split()
    assert check_typed(arguments, KeyList(program)) is None


@pytest.mark.slow
def test_the_key_list_and_its_page_follow_the_code():
    assert json.loads((HERE / "keys.json").read_text()) == json.loads(json.dumps(generate.listing())), (
        REGENERATE
    )
    assert (CONF.parent / "docs/keys.md").read_text(encoding="utf-8") == generate.page(), REGENERATE


@pytest.mark.parametrize("program", generate.PROGRAMS)
def test_help_has_a_line_for_each_key_and_no_other(program):
    keys = KeyList(program)
    assert {key for lines in keys.headings.values() for key in lines} == set(keys.defaults)
    shown = {line.split()[0].partition("=")[0] for line in run(program, "--help").out.splitlines() if line}
    assert shown >= set(keys.defaults)
    for group, choices in keys.options.items():
        rows = [row for choice in choices for row in keys.option_rows(group, choice)]
        assert [key for key, _, line in rows if line.startswith("An option of")] == []
    for example in keys.examples.values():
        assert check_typed(["-m", *example.split()[1:]], keys) is None


def test_ctrl_c_while_the_libraries_load(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\ntry: print(flush=True); time.sleep(60)\nexcept BaseException: raise ImportError"
    )
    code = "from ofu.cli.start import start; start('train', 'slow')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 130)


def as_hydra_reads(*typed):
    """Each argument's value, or its values in a sweep. DDP's processes put them through a second time."""
    arguments = for_hydra(typed, ())
    assert for_hydra(arguments, ()) == arguments
    (override,) = OverridesParser.create().parse_overrides(arguments[-1:])
    if override.is_sweep_override():
        return tuple(as_hydra_reads(f"{override.key_or_group}={v}") for v in override.sweep_string_iterator())
    return override.value()


@pytest.mark.parametrize(
    "name",
    [
        *(
            "2025.10",
            "2025_01_15",
            "007",
            "1e3",
            "true",
            "inf",
            "café",
            "写真",
            "Bob's",
            "photos (2)",
            "cam[1]",
        ),
        *(
            "[1]",
            "a,b",
            "a=b",
            'the "best"',
            "{x}",
            " edge ",
            "C:\\new\\dir\\",
            "it\\'s",
            "range(3)",
            "#1 50%",
        ),
    ],
)
def test_a_path_stays_text(name):
    assert as_hydra_reads(f"stream.path={name}") == name


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["model.classes=[1.10,true, Bob's ,café (2),null]"], ["1.10", "true", "Bob's", "café (2)", "null"]),
        (["model.classes=['a, b', \"c\"]"], ["a, b", "c"]),
        (["model.classes=10"], 10),
        (["model.classes=1.10"], "1.10"),
        (["out='a b=c'"], "a b=c"),
        (["out=a\\ b\\,c"], "a b,c"),
        (["out=runs/${seed}"], "runs/${seed}"),
        (["export=null"], None),
        (["-m", "stream.path=1.10,café,'a,b'"], ("1.10", "café", "a,b")),
        (["-m", "ckpt=choice(a,b)"], ("a", "b")),
        (["-m", "model.classes=[1,2],[é,4]"], (["1", "2"], ["é", "4"])),
    ],
)
def test_lists_sweeps_and_hydras_own_quoting(typed, meant):
    assert as_hydra_reads(*typed) == meant
