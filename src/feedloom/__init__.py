"""feedloom decides what a feed shows next.

Names load on first use, so that `import feedloom` and `feedloom --help` do not wait for numba.
"""

from feedloom.errors import ConfigError, FeedloomError, InputError, StorageError
from feedloom.records import Event, Item
lazy from feedloom.engine import AsyncEngine, AuthorSuggestion, Engine, Entry, Explanation, Page
lazy from feedloom.predictor import Matrix, Predictor

__all__ = [
    "AsyncEngine",
    "AuthorSuggestion",
    "ConfigError",
    "Engine",
    "Entry",
    "Event",
    "Explanation",
    "FeedloomError",
    "InputError",
    "Item",
    "Matrix",
    "Page",
    "Predictor",
    "StorageError",
]
