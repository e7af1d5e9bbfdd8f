from pathlib import Path

import numpy as np

folder = Path("data/CIFAR-10-C")
folder.mkdir(parents=True)
np.save(folder / "labels.npy", np.tile(np.arange(64) % 10, 5))
np.save(folder / "fog.npy", np.zeros((5 * 64, 32, 32, 3), np.uint8))
