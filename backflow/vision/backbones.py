"""The paper's five backbones and an MLP, for 32×32 RGB images. Each builder takes the number of classes."""

from torch import nn
from torchvision import models

from backflow.vision.decoding import IMAGE_SIZE


def mlp(classes: int, width: int = 128) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(3 * IMAGE_SIZE * IMAGE_SIZE, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )


def smallcnn(classes: int, batchnorm: bool = False) -> nn.Module:
    features = models.vgg.make_layers([32, 32, "M", 64, 64, "M", 128], batchnorm)
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


def vgg11(classes: int, batchnorm: bool = True) -> nn.Module:
    features = models.vgg.make_layers(models.vgg.cfgs["A"], batchnorm)
    for layer in features:
        if isinstance(layer, nn.Conv2d):  # as torchvision's VGG does
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.get_parameter("bias"))
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(512, classes))


def resnet18(classes: int) -> nn.Module:
    """With the CIFAR stem: a 3×3 convolution of stride 1, and no pooling."""
    model = models.resnet18(num_classes=classes)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model


def mobilenetv2(classes: int, dropout: float = 0.2) -> nn.Module:
    return models.mobilenet_v2(num_classes=classes, dropout=dropout)


def vit_b16(classes: int, random_head: bool = False) -> nn.Module:
    """A 2×2 grid of 16-pixel patches. torchvision sets the head to zero; `random_head` uses `nn.Linear`'s default."""
    model = models.vit_b_16(image_size=IMAGE_SIZE, num_classes=classes)
    if random_head:
        model.heads.head.reset_parameters()
    return model
