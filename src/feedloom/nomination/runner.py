"""Runs nominators concurrently, so that their Redis reads share round trips. A failed nominator yields no items."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from inspect import isgeneratorfunction
from time import perf_counter
from types import GeneratorType
from typing import Any

from feedloom.components.context import Context
from feedloom.components.invocation import invoke_component, record_failure, resume_component
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator
from feedloom.filtering.nominations import NO_PACKED_NOMINATIONS, PackedNominations, count_nominations
from feedloom.filtering.repetition import hold_items
from feedloom.storage.steps import ErrorTolerantBatch, Steps, gather_steps, run_during_io


class BoundNominator:
    """A nominator and the values that every request needs from it, which are slower to read from its model."""

    __slots__ = ("can_suspend", "limit", "nominate", "nominator", "stage")

    def __init__(self, nominator: Nominator) -> None:
        self.nominator = nominator
        self.nominate = nominator.nominate
        self.limit = nominator.limit
        self.stage = f"nominator:{nominator.name}"
        self.can_suspend = not nominator.inline or isgeneratorfunction(nominator.nominate)


def run_nominators(context: Context, sources: Sequence[BoundNominator]) -> Steps[list[PackedNominations]]:
    """Return the eligible items of each of `sources`, by descending score.

    Nominators that can suspend start first, so that the others run while those wait for Redis or a thread.
    """
    results: list[Any] = [None] * len(sources)  # None until started, then a generator while suspended
    for index, source in enumerate(sources):
        if source.can_suspend:
            results[index] = _start_nominator(context, source)
    if GeneratorType not in map(type, results):
        _start_remaining(context, sources, results)
    # This repeats only if an inline `nominate` returns a generator without being a generator function.
    while GeneratorType in map(type, results):
        suspended = [index for index, result in enumerate(results) if type(result) is GeneratorType]
        reads = gather_steps(*(results[index] for index in suspended), batch_type=ErrorTolerantBatch)
        resumed = yield from run_during_io(reads, partial(_start_remaining, context, sources, results))
        for index, result in zip(suspended, resumed, strict=True):
            results[index] = result
    return results


def run_nominators_for_batch(
    contexts: Sequence[Context], sources: Sequence[BoundNominator]
) -> Steps[list[list[PackedNominations]]]:
    """Return `run_nominators` for each of `contexts`. All of `sources` must be inline.

    Each nominator runs for every context in turn, which keeps its code and data in the CPU's caches. A context's trace
    omits the time spent on the others, so it ends before the current time.
    """
    results: list[list[PackedNominations]] = [[] for _ in contexts]
    for source in sources:
        for context, nominations in zip(contexts, results, strict=True):
            idle_seconds = perf_counter() - context.trace[-1][2]
            result: Any = _start_nominator(context, source)
            if type(result) is GeneratorType:
                (result,) = yield from gather_steps(result, batch_type=ErrorTolerantBatch)
            nominations.append(result)
            stage, count, end_time = context.trace[-1]
            context.trace[-1] = stage, count, end_time - idle_seconds
    return results


def _start_remaining(context: Context, sources: Sequence[BoundNominator], results: list[Any]) -> None:
    for index, source in enumerate(sources):
        if results[index] is None:
            results[index] = _start_nominator(context, source)


def _start_nominator(context: Context, source: BoundNominator) -> PackedNominations | Steps[PackedNominations]:
    """Call `nominate`. Returns its packed result or, if it suspended, a generator that returns that result."""
    if context.nominator_exclusions and (keys := context.nominator_exclusions.get(source.nominator.name)) is not None:
        context = copy(context)  # it shares the lists of stages and failures
        context.request_state = hold_items(context.request_state, keys)
    result = invoke_component(source.nominator, source.nominate, context)
    if type(result) is Nominations and (packed := result.get_packed(context.request_state)) is not None:
        count = count_nominations(packed)
        if count <= source.limit:  # the usual case, which needs neither validation nor truncation
            context.record_stage(source.stage, count)
            return packed
    if type(result) is GeneratorType:
        return _resume_nominator(context, source, result)
    return _finish_nominator(context, source, result)


def _resume_nominator(context: Context, source: BoundNominator, steps: Steps[Any]) -> Steps[PackedNominations]:
    """Run `steps` and record the stage as soon as they end, so that the wait is attributed to this nominator."""
    return _finish_nominator(context, source, (yield from resume_component(source.nominator, steps)))


def _finish_nominator(context: Context, source: BoundNominator, result: Any) -> PackedNominations:
    """Validate and pack `result`, which is the return value or the exception of `nominate`, and record the stage."""
    try:
        if isinstance(result, Exception):
            raise result
        packed = context.pack_nominations(result, source.limit)
    except Exception as error:
        record_failure(context, source.nominator, error)
        packed = NO_PACKED_NOMINATIONS
    context.record_stage(source.stage, count_nominations(packed))
    return packed
