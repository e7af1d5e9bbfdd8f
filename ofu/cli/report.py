"""`ofu-report`: one HTML file for a run or a sweep."""

import argparse
import sys
from pathlib import Path

from ofu.errors import OfuError


def main() -> None:
    parser = argparse.ArgumentParser(
        "ofu-report",
        description="Write one HTML file on runs of ofu-adapt, finished or not, or on ofu-serve's streams.",
    )
    parser.add_argument("folders", metavar="DIR", nargs="+", help="a run, or a folder with runs at any depth")
    parser.add_argument("--out", metavar="FILE", help="default: report.html, or NAME.svg, in the first DIR")
    parser.add_argument("--figure", metavar="NAME", help="save only this figure, named as in its caption")
    arguments = parser.parse_args()
    from ofu.report import write_report  # NumPy need not load for --help.

    name = f"{arguments.figure}.svg" if arguments.figure else "report.html"
    out = arguments.out or Path(arguments.folders[0]) / name
    try:
        problems = write_report(arguments.folders, out, arguments.figure)
    except OfuError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
    for path, reason in problems:
        print(f"warning: left out {path}: {reason}", file=sys.stderr)
    print(f"Wrote {out}")
