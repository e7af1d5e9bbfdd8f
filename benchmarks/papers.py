"""The runs behind docs/results.md.

    python benchmarks/papers.py commands             print the adapt.py commands
    python benchmarks/papers.py run [NAME ...]       run those sweeps, or all, in this process; then collect
    python benchmarks/papers.py collect              runs/results -> benchmarks/results/papers.csv -> the page

The models c10, c10-entropy and c10-moco must be in `--runs`; the page says how to train them.
"""

import argparse
import csv
import json
import sys
from pathlib import Path

import pages

RESULTS = Path(__file__).parent / "results/papers.csv"
COMMON = "-m ckpt={runs}/c10 out={runs}/results score_source=false"
COMMON += " trainer.enable_progress_bar=false"
SIX = "flhftl,ftfwh,fth,rogd,uogd,atlas"
BOTH = "corruption=none,fog"
OPEN = "shift=open_world corruption=all stream.steps=150"
OTHER_MODELS = "ckpt={runs}/c10-entropy,{runs}/c10-moco"
MEMBERS = "method.ensemble=[{runs}/c10-entropy,{runs}/c10-moco]"

SWEEPS = {
    "ols": f"seed=0,1,2 {BOTH} method=source,oracle,{SIX}",
    "ofu": f"seed=0,1,2 {BOTH} method={SIX},source ssl=rotation",
    "auto": f"seed=0,1,2 {BOTH} method=auto",
    "bernoulli": f"shift=bernoulli {BOTH} method=flhftl score_source=true",
    "bernoulli_ofu": f"shift=bernoulli {BOTH} method=flhftl ssl=rotation",
    "bernoulli_auto": f"shift=bernoulli {BOTH} method=auto",
    "losses": f"{OTHER_MODELS} {BOTH} method=flhftl score_source=true",
    "entropy": f"ckpt={{runs}}/c10-entropy {BOTH} method=flhftl ssl=entropy",
    "moco": f"ckpt={{runs}}/c10-moco {BOTH} method=flhftl ssl=moco",
    "losses_auto": f"{OTHER_MODELS} {BOTH} method=auto",
    "equation5": f"{BOTH} method=oracle ssl=rotation",
    "order": f"{BOTH} method=flhftl ssl=none,rotation update_first=true",
    "self_training": f"method=self_training ssl=rotation {MEMBERS}",
    "true_labels": "method=oracle_labels ssl=rotation",
    "tta": f"{OPEN} seed=0,1,2 method=source,bn,tent,eata",
    "lame": f"{OPEN} seed=0,1,2 method=lame method.norm=batch",
    "ods": f"{OPEN} seed=0,1,2 method=note ods=none,do",
    "cotta": f"{OPEN} method=cotta",
    "open_auto": f"{OPEN} seed=0,1,2 method=auto",
    "gamma2": f"{OPEN} shift.gamma=2 method=source,bn,tent,eata",
    "gamma2_lame": f"{OPEN} shift.gamma=2 method=lame method.norm=batch",
    "gamma2_ods": f"{OPEN} shift.gamma=2 method=note ods=none,do",
    "gamma2_auto": f"{OPEN} shift.gamma=2 method=auto",
    "tracker_alone": f"{OPEN} method=tent,note ods=do ods.optimiser=false",
    "tent_ods": f"{OPEN} method=tent ods=do",
    "so": f"{OPEN} method=note ods=so",
    "note_lame": f"{OPEN} method=note_lame",
}


def arguments(name: str, runs: Path) -> list[str]:
    by_key = {word.split("=")[0]: word for word in f"{COMMON} {SWEEPS[name]}".split()}
    return [word.format(runs=runs) for word in by_key.values()]


def row_of(summary: dict) -> dict:
    config, method = summary["config"], summary["method"]
    return {
        "model": Path(config["ckpt"]).name,
        "shift": config["shift"]["name"],
        "gamma": config["shift"].get("gamma", ""),
        "corruption": config["corruption"]["name"],
        "method": method["name"],
        "ssl": method.get("ssl", "none"),
        "tau": method.get("tau", ""),
        "ods": "tracker" if method.get("ods_optimiser") is False else method.get("ods", "none"),
        "update_first": config["update_first"],
        "seed": config["seed"],
        "samples": summary["samples"],
        "error": round(summary["error"], 5),
        "source_error": round(summary["source_error"], 5) if "source_error" in summary else "",
        "marginal_kl": round(summary["marginal_kl"], 4),
        "update": " ".join(f"{k}={method[f'ssl_{k}']}" for k in ("lr", "epochs", "norm") if "tau" in method),
        "weights": summary["weights_sha256"][:8],
    }


def collect(runs: Path) -> None:
    rows = [row_of(json.loads(path.read_text())) for path in runs.glob("results/*/summary.json")]
    if not rows:
        sys.exit(f"error: {runs / 'results'} holds no finished run.")
    with RESULTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=lambda row: list(map(str, row.values()))))
    pages.main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["commands", "run", "collect"])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SWEEPS))
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    asked = parser.parse_intermixed_args()
    if unknown := set(asked.names) - set(SWEEPS):
        parser.error(f"there is no sweep {min(unknown)}")
    for name in asked.names or SWEEPS:
        if asked.action == "commands":
            print("python adapt.py", *arguments(name, asked.runs))
        elif asked.action == "run":
            from ofu.cli import adapt

            sys.argv[1:] = arguments(name, asked.runs)
            adapt.main()
    if asked.action != "commands":
        collect(asked.runs)


if __name__ == "__main__":
    main()
