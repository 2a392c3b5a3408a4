"""The MNIST model of TRADES (Zhang et al., 2019, arXiv 1901.08573)."""

from collections import OrderedDict

from torch import nn

from bench.utils.checkpoints import read_checkpoint
from bench.utils.downloads import fetch_file

FILE_NAME = "mnist_smallcnn_trades.pt"
CHECKSUM = "sha256:5b99888064f692047d5592b38df2dde126aa1b991a26c6aad683ce709634bea0"
COMMIT = "f94f41489ffe9e4486558bf01ff34e1fb8d55490"
URL = f"https://raw.githubusercontent.com/yaodongyu/TRADES/{COMMIT}/checkpoints/model_mnist_smallcnn.pt"


def mnist_trades() -> nn.Module:
    """99.48% clean. The robust model of yaodongyu/TRADES (MIT)."""
    features, head = nn.Sequential(), nn.Sequential(nn.Flatten())
    for number, widths in enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], 1):
        features.add_module(f"conv{number}", nn.Conv2d(*widths, 3))
        if number % 2 == 0:
            features.append(nn.MaxPool2d(2))
        features.append(nn.ReLU())
    for number, widths in enumerate([(1024, 200), (200, 200), (200, 10)], 1):
        head.add_module(f"fc{number}", nn.Linear(*widths))
        if number < 3:
            head.append(nn.ReLU())
    network = nn.Sequential(OrderedDict(feature_extractor=features, classifier=head))
    network.load_state_dict(read_checkpoint(fetch_file(FILE_NAME, CHECKSUM, [URL])))
    return network.eval()
