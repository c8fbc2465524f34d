"""The settings of one `[predictors.NAME]` table."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from feedloom.config.types import Settings

Measure = Literal["jaccard", "sorensen", "cosine", "union"]


class MatrixSettings(Settings):
    """The contribution of one matrix to the similarity of two items."""

    weight: float = Field(1.0, ge=-1e9, le=1e9)
    measure: Measure = "jaccard"
    max_set_size: int | None = Field(None, ge=2)
    min_common: int = Field(1, ge=1)
    shrink: float = Field(0.0, ge=0, le=1e9)


class PredictorSettings(Settings):
    """The arguments of a `Predictor`, except its name and connection."""

    matrices: dict[Annotated[str, Field(min_length=1)], MatrixSettings] = Field(min_length=1)
    limit: Annotated[int, Field(ge=0)] | Literal["all"] = 128
    prefix: str | None = Field(None, min_length=1)

    @field_validator("limit", mode="before")
    @classmethod
    def _parse_limit(cls, value: object) -> object:
        """Accept a non-negative integer, or None or "all" for no limit. TOML has no null."""
        if value is None or value == "all":
            return "all"
        if type(value) is not int or value < 0:
            raise ValueError(f'must be an integer from 0, or "all", not {value!r}')
        return value
