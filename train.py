"""Train a classifier. `python train.py --help` lists the options."""

from ofu.cli.train import main

if __name__ == "__main__":
    main()
