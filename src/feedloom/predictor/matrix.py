"""The settings of one of a Predictor's matrices."""

from typing import Any

from pydantic import ValidationError

from feedloom.config.predictors import MatrixSettings
from feedloom.errors import ConfigError, format_value


class Matrix(MatrixSettings):
    """Relates sets (users, orders, tags) to items, and adds `weight` times its measure to each pair's similarity.

    `measure` is "jaccard", "sorensen", "cosine" or "union". The options are `min_common`, `shrink` and
    `max_set_size`, which `feedloom.similarity.types.IncidenceMatrix` describes.
    """

    def __init__(self, weight: float = 1.0, measure: str = "jaccard", **options: Any) -> None:
        settings: dict[str, Any] = {"weight": weight, "measure": measure, **options}
        try:
            super().__init__(**settings)
        except ValidationError as error:
            messages = [
                f"{detail['loc'][0]}={format_value(detail['input'])}: {detail['msg']}" for detail in error.errors()
            ]
            raise ConfigError(f"invalid Matrix arguments: {'; '.join(messages)}") from None
