"""The base class of all typed settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from backflow.errors import to_user_error


class Settings(BaseModel):
    """Frozen, and strict: an unknown key, `true` for a number or a NaN is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise to_user_error(error) from None
