"""A six-layer network that trains in minutes on a CPU."""

from torch import nn

from ofu.errors import check_number


class SmallNet(nn.Sequential):
    """Pooling comes straight after a convolution, so normalisation and ReLU see a quarter of the values."""

    def __init__(self, num_classes: int = 10, channels: int = 3, width: int = 16) -> None:
        super().__init__()
        check_number("width", width, 1, 4096, whole=True)
        for i, (multiple, pool) in enumerate(
            [(1, True), (2, False), (2, True), (4, False), (4, True), (4, False)]
        ):
            self.add_module(f"conv{i}", nn.Conv2d(channels, multiple * width, 3, padding=1, bias=False))
            channels = multiple * width
            if pool:
                self.add_module(f"pool{i}", nn.MaxPool2d(2, ceil_mode=True))
            self.add_module(f"bn{i}", nn.BatchNorm2d(channels))
            self.add_module(f"relu{i}", nn.ReLU(inplace=True))
        self.add_module("average", nn.AdaptiveAvgPool2d(1))
        self.add_module("flatten", nn.Flatten())
        self.add_module("head", nn.Linear(channels, num_classes))
