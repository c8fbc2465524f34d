"""The public calls and the request pipeline."""

from feedloom.engine.author_suggestions import AuthorSuggestion
from feedloom.engine.client import AsyncEngine, Engine
from feedloom.engine.compiled_config import compile_config
from feedloom.engine.explain import Explanation
from feedloom.engine.page import Entry, Page

__all__ = ["AsyncEngine", "AuthorSuggestion", "Engine", "Entry", "Explanation", "Page", "compile_config"]
