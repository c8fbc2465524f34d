"""The stored result of learning one surface's blend."""

from typing import Any

from feedloom.config.types import Settings


class BlendSurface(Settings):
    """The settings of a surface that affect training. Weights are not among them, so they never change the result."""

    nominators: dict[str, dict[str, Any]]  # the options of the enabled built-in nominators, by name
    repeats: bool = False
    max_age: float | None = None  # seconds
    half_life: float | None = None  # the ranker's, in seconds


class BlendModel(Settings):
    """Log-odds coefficients by feature name. A feature that never varied in training is absent."""

    surface: BlendSurface
    coefficients: dict[str, float]
    precision: list[list[float]]  # of the posterior, in the order of `coefficients`
    score_scales: dict[str, float]  # by source name: its mean positive score
    request_count: int  # summed over the builds that contributed to `coefficients`
    trained_until: float  # Unix seconds: the time of the last build that trained. The next trains on later requests.
    event_count: int  # at that build
    # That build's mean loss on held-out requests, in nats. `coefficients` are those with the lower loss.
    validation_loss: float
    previous_loss: float
