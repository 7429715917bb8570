"""ResNet: convolutions that learn what to add to their input."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.models.options import require
from firebrick.models.sizes import Axes, free
from firebrick.models.vision.classifier import ConvolutionalClassifier, ConvolutionalOptions


@dataclass(frozen=True, kw_only=True)
class ResNetOptions(ConvolutionalOptions):
    width: int  # of the stem and the first stage; each later stage doubles it
    depths: tuple[int, ...]
    block: Literal["basic", "bottleneck"] = "bottleneck"
    late_stride: bool = False  # in a bottleneck's 3 x 3 convolution, as in "ResNet v1.5"
    weight_decay: float = 1e-4


def normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, options: ResNetOptions, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        if options.block == "basic":
            self.outputs = width
            steps = [normalised(inputs, width, 3, stride), normalised(width, width, 3)]
        else:
            self.outputs = 4 * width
            early, late = (1, stride) if options.late_stride else (stride, 1)
            steps = [normalised(inputs, width, 1, early), normalised(width, width, 3, late)]
            steps.append(normalised(width, self.outputs, 1))
        self.steps = nn.ModuleList(steps)
        keeps_shape = (inputs, stride) == (self.outputs, 1)
        self.shortcut = (
            nn.Identity() if keeps_shape else normalised(inputs, self.outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.steps
        change = first(x)
        for step in rest:
            change = step(F.relu(change))
        return F.relu(change + self.shortcut(x))


class ResNet(ConvolutionalClassifier[ResNetOptions]):
    """He et al., 2015, "Deep Residual Learning for Image Recognition", arXiv:1512.03385."""

    presets = {
        "paper": ResNetOptions(
            image_size=224, classes=1000, width=64, depths=(3, 4, 6, 3), batch_size=32, lr=0.0125
        ),
        "tiny": ResNetOptions(
            image_size=16, classes=4, width=4, depths=(1, 1), batch_size=8, lr=0.02
        ),
    }

    def __init__(self, options: ResNetOptions) -> None:
        super().__init__(options)
        require(bool(options.depths), "depths is empty; it needs the blocks of each stage.")
        channels, self.blocks = options.width, nn.Sequential()
        self.stem = normalised(options.channels, channels, 7, 2)
        for stage, depth in enumerate(options.depths):
            for number in range(depth):
                stride = 2 if stage and not number else 1
                block = Residual(options, channels, options.width << stage, stride)
                self.blocks.append(block)
                channels = block.outputs
        self.head = nn.Linear(channels, options.classes)
        self.reset_parameters()

    def free_axes(self) -> dict[str, Axes]:
        """A side above the total stride leaves BatchNorm several values, even in one row."""
        most, least = self.options.image_size, (2 << len(self.options.depths)) + 1
        return {"images": {2: free("height", most, least), 3: free("width", most, least)}}

    def forward(self, images: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.stem(images)), 3, 2, 1)
        return self.head(self.blocks(x).mean((2, 3)))
