"""Merges the small batches of concurrent asyncio calls into one pipeline for each node, so they share a round trip."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from hiredis import pack_command

from feedloom.storage.retry import Node
from feedloom.storage.steps import CommandBatch

# A larger batch has a connection of its own, so that small ones do not wait for it.
MAX_SHARED_COMMANDS = 32
MAX_SHARED_BYTES = 1 << 16
_MAX_PIPELINE_COMMANDS = 128


def is_shareable(batch: CommandBatch) -> bool:
    """Return whether `batch` is small. A command that cannot be encoded raises here, where it fails only its caller."""
    return len(batch) <= MAX_SHARED_COMMANDS and sum(map(len, map(pack_command, batch))) <= MAX_SHARED_BYTES


class _Pipeline:
    def __init__(self) -> None:
        self.commands: CommandBatch = []
        self.callers: list[tuple[asyncio.Future[list[Any]], slice]] = []  # each with its range of `commands`


class PipelineMerger:
    """Merges the batches of one event loop iteration. `execute` returns a reply or an error for each command."""

    def __init__(self, execute: Callable[[Node, CommandBatch], Awaitable[list[Any]]]) -> None:
        self._execute = execute
        self._open_pipelines: dict[Node, _Pipeline] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def submit_batch(self, node: Node, batch: CommandBatch) -> asyncio.Future[list[Any]]:
        """Return a future of the replies to `batch`. Cancelling it affects no other caller."""
        loop = asyncio.get_running_loop()
        pipeline = self._open_pipelines.get(node)
        if pipeline is None or len(pipeline.commands) + len(batch) > _MAX_PIPELINE_COMMANDS:
            pipeline = self._open_pipelines[node] = _Pipeline()
            # Not `create_task`, whose factory may start the task before any batch is added.
            task = asyncio.Task(self._send_pipeline(node, pipeline), loop=loop)
            self._tasks.add(task)
            task.add_done_callback(lambda _: self._finish_pipeline(node, pipeline, task))
        future = loop.create_future()
        pipeline.callers.append((future, slice(len(pipeline.commands), len(pipeline.commands) + len(batch))))
        pipeline.commands += batch
        return future

    async def _send_pipeline(self, node: Node, pipeline: _Pipeline) -> None:
        self._close_pipeline(node, pipeline)
        replies = await self._execute(node, pipeline.commands)
        for future, command_range in pipeline.callers:
            if not future.done():
                future.set_result(replies[command_range])

    def _close_pipeline(self, node: Node, pipeline: _Pipeline) -> None:
        if self._open_pipelines.get(node) is pipeline:
            del self._open_pipelines[node]

    def _finish_pipeline(self, node: Node, pipeline: _Pipeline, task: asyncio.Task[None]) -> None:
        """Pass the exception or cancellation of `task` to its callers."""
        self._tasks.discard(task)
        if task.cancelled():
            self._close_pipeline(node, pipeline)
            for future, _ in pipeline.callers:
                future.cancel()
        elif (error := task.exception()) is not None:
            for future, _ in pipeline.callers:
                if not future.done():
                    future.set_exception(error)
