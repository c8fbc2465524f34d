"""Runs the steps of a build. A step is a module-level function `step(context, input, *shared)`.

Its arguments and its result can be pickled, and do not grow with the event log: bulk data goes through `context.store`.
A step that uses Redis is an I/O generator.
"""

from collections.abc import Callable, Iterable
from inspect import isgeneratorfunction
from typing import Any, NamedTuple

from feedloom.builder.spill import SpillFiles, SpillStore
from feedloom.errors import StorageError
from feedloom.kernels.memory import release_free_memory
from feedloom.storage.generations import GenerationWriter
from feedloom.storage.steps import Steps

Step = Callable[..., Any]


class StepContext(NamedTuple):
    store: SpillStore
    writer: GenerationWriter
    thread_count: int | None = None  # the most that one step may use; None for one for each CPU


class WorkerLostError(StorageError):
    """A worker stopped, and its spill files are gone."""


class BuildExecutor:
    """Runs steps one after another in this process. `context` is also that of the code between the steps."""

    parallelism = 1  # the number of steps that run at a time

    def __init__(self, writer: GenerationWriter, store: SpillStore | None = None) -> None:
        self.local_files = SpillFiles()
        self.is_large = False  # whether the dataset has several chunks, so that `release_memory` is worth its cost
        self.context = StepContext(store=store or self.local_files, writer=writer)

    def run_steps(
        self, step: Step, inputs: Iterable[Any], *shared: Any, consume: Callable[[Any], object]
    ) -> Steps[None]:
        """Run `step` for each of `inputs`, and call `consume` with each result, in the order of `inputs`."""
        for value in inputs:
            if isgeneratorfunction(step):
                consume((yield from step(self.context, value, *shared)))
            else:
                consume((yield from self.context.writer.compute(step, self.context, value, *shared)))
            yield from self.context.writer.renew_lease()
        self.release_memory()

    def map_steps(self, step: Step, inputs: Iterable[Any], *shared: Any) -> Steps[list[Any]]:
        """Return the result of `step` for each of `inputs`."""
        results: list[Any] = []
        yield from self.run_steps(step, inputs, *shared, consume=results.append)
        return results

    def cache_value(self, value: object) -> None:
        """Declare that many calls will have the immutable `value` in `shared`, so that it is sent to a worker once."""

    def release_memory(self) -> None:
        """Return the memory that earlier stages freed, which would otherwise add to the peak of later ones."""
        if self.is_large:
            self.local_files.release_pages()
            release_free_memory()

    def close(self) -> None:
        """Stop the steps and delete the spill files."""
        self.local_files.close()
