"""The types that several sections of a study file share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from maskmill.masking.strategies import check_rate

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]*$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Rate = Annotated[float, Field(strict=True, allow_inf_nan=False), AfterValidator(check_rate)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


ONE_OR_MORE = BeforeValidator(_as_list)
