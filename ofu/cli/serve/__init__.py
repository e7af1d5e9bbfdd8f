"""`ofu-serve`. This file imports little, so that the command can answer at once."""

from ofu.cli.start import start


def main() -> None:
    start("serve", "ofu.cli.serve.run")
