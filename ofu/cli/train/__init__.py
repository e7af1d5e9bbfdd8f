"""`ofu-train`. This file imports little, so that the command can answer at once."""

from ofu.cli.start import start


def main() -> None:
    start("train", "ofu.cli.train.run")
