"""`ofu-adapt`. This file imports little, so that the command can answer at once."""

from ofu.cli.start import start


def main() -> None:
    start("adapt", "ofu.cli.adapt.run")
