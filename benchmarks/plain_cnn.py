"""Table 1 of Zhao et al. (2022) in plain torch: the baseline for speed, and the reference in the tests."""

from torch import nn


def plain_cnn(flattened=19968, filters=(32, 64, 128), kernel=5, dropout=0.4):
    """Takes (B, 1, n, n, slices)."""
    layers = []
    for depth, (inputs, outputs) in enumerate(zip((1, *filters), filters)):
        convolution = nn.Conv3d(inputs, outputs, kernel, stride=1 if depth else 2, padding=1 if depth else 0)
        layers += [
            convolution,
            nn.BatchNorm3d(outputs),
            nn.ReLU(),
            nn.MaxPool3d(2),
            nn.Dropout3d(dropout if depth else 0),
        ]
    layers.append(nn.Flatten())
    for inputs, outputs in ((flattened, 64), (64, 16), (16, 4)):
        layers += [
            nn.Linear(inputs, outputs),
            nn.BatchNorm1d(outputs),
            nn.ReLU(),
            nn.Dropout(dropout if outputs == 64 else 0),
        ]
    return nn.Sequential(*layers, nn.Linear(4, 2))
