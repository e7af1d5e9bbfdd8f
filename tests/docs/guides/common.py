"""The names that any page may presume. A file here named after a page, or `readme.py`, adds its own."""

from torch.utils.data import DataLoader, TensorDataset

import harness
import toys

model = toys.model()
x_val, y_val = toys.VAL
x_train, y_train = toys.TRAIN
stream = toys.stream(12)
x = stream[0]
module = harness.Host()
loader = DataLoader(TensorDataset(*toys.labelled(96, seed=5, prior=(0.8, 0.1, 0.1))), batch_size=8)
