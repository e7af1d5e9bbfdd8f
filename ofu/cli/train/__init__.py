"""`ofu-train`. This file imports little, so that the command can answer at once."""


def main() -> None:
    from ofu.cli.train import run

    run.main()
