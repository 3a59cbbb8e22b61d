"""The typed settings of the studies. Imports no torch."""

from typing import Annotated

from pydantic import AfterValidator, Field

from backflow.config.schema import check_unique
from backflow.settings import Settings
from backflow.vision.settings import Augmentation

_AS_SET = AfterValidator(lambda values: sorted(check_unique(values)))  # so that the order does not change a group id
Augmentations = Annotated[list[Augmentation], _AS_SET]
Scales = Annotated[list[Annotated[float, Field(gt=0, le=1)]], _AS_SET]


class Tomography(Settings):
    first: Augmentations = Field(min_length=2)
    second: Augmentations = Field(min_length=1)


class Linearised(Settings):
    scales: Scales = Field(min_length=1)


class Curriculum(Settings):
    stages: Augmentations = Field(min_length=2)
    steps: int = Field(ge=1)
    random_orders: int = Field(ge=1)
