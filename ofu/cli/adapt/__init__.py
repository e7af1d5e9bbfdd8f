"""`ofu-adapt`. This file imports little, so that the command can answer at once."""


def main() -> None:
    from ofu.cli.adapt import run

    run.main()
