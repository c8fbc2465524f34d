"""Validated settings. The built-in surfaces are in `builtin.toml`."""

from feedloom.config.loading import ConfigSource, load
from feedloom.config.schema import IMPRESSION, Config
from feedloom.config.types import Count, Duration, Settings, Weight
from feedloom.config.variant_editing import promote_variant

__all__ = ["IMPRESSION", "Config", "ConfigSource", "Count", "Duration", "Settings", "Weight", "load", "promote_variant"]
