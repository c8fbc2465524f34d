"""The base class of nominators, filters, rankers, rules and features."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, ClassVar

from pydantic import Field

from feedloom.builder.artifact import Artifact
from feedloom.config import Duration, Settings


class FeedbackReads(IntEnum):
    """How current a component needs the feedback counts to be. A surface takes the highest of its components'."""

    NEVER = 0
    PERIODIC = 1  # at most a second late, and including the impressions and events that this process has recorded
    IMMEDIATE = 2  # also including this process's own pages, which costs one more command in each request


class Component(Settings):
    """A subclass's fields are its options in the configuration."""

    role: ClassVar[str]
    inline: ClassVar[bool] = False
    """True if it never blocks. Otherwise it runs on a thread, and fails if it takes longer than `deadline`."""

    built_in: ClassVar[bool] = False
    """Set by `register_built_in`, and not inherited."""

    reads_feedback: ClassVar[FeedbackReads] = FeedbackReads.NEVER
    """Whether it reads `context.feedback`. A subclass may replace this with a property that depends on its options."""

    name: str = Field(default="", exclude=True)
    kind: str = ""
    deadline: Duration = 0.25

    def list_artifacts(self) -> Sequence[Artifact]:
        """Return the artifacts that this component reads with `context.get_artifact`. It may depend only on options."""
        return ()

    def describe_failure(self) -> str:
        """Return the effect of this component's failure on the page, for the log."""
        return "the page is built without it"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.built_in and "inline" not in vars(cls):
            cls.inline = False  # the code that a subclass adds to a built-in component may block
        cls.built_in = False
