"""Adapt a classifier to a stream. `python adapt.py --help` lists the options."""

from ofu.cli.adapt import main

if __name__ == "__main__":
    main()
