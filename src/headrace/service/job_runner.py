"""Runs any number of jobs on a service for one Python caller, and yields their deltas to a thread or an asyncio task.

Only a window of the jobs is tokenised and queued at a time, so a batch's size costs neither the scheduler nor memory.
"""

import asyncio
import contextlib
import secrets
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from queue import SimpleQueue

from headrace.core.errors import EngineError, RequestError
from headrace.service.engine_service import EngineService
from headrace.service.service import GenerationJob
from headrace.text.output import Output

MakeJob = Callable[[], GenerationJob]  # It tokenises a prompt, and raises RequestError if that is invalid.
JobError = RequestError | EngineError
JobEvent = tuple[int, Output | JobError]  # A job's index, with its next delta or the error that has ended it.

# No more jobs start while the unfinished ones hold this much. One decoded photograph can take 100 MB.
MAX_IMAGE_BYTES = 1_000_000_000


class JobRunner:
    """A job that fails affects no other.

    Iterate once, with `events` or with `async_events`. Leaving the iteration early aborts the unfinished jobs.
    """

    def __init__(self, service: EngineService, job_makers: Sequence[MakeJob], is_streamed: bool) -> None:
        self._service = service
        self._job_makers = job_makers
        self._num_jobs = len(job_makers)
        self._group_size = service.options.max_num_seqs
        self._is_streamed = is_streamed
        self._parent_id = secrets.randbits(63)  # The scheduler's fairness counts all the jobs as one call.
        self._num_started = 0
        self._num_finished = 0
        self._prompts_to_report: dict[int, GenerationJob] = {}  # The jobs whose first delta has not been seen.
        self._image_bytes: dict[int, int] = {}  # For each unfinished job that has images, their size.
        self._aborts: dict[int, Callable[[], None]] = {}  # For each unfinished job, what aborts its group.
        self._lock = threading.Lock()  # A task may be cancelled while a worker thread is starting its jobs.
        self._is_aborted = False

    def events(self) -> Generator[JobEvent, None, None]:
        queue: SimpleQueue[JobEvent] = SimpleQueue()
        try:
            while self._num_finished < self._num_jobs:
                while self._should_start_more():
                    self._start_more(queue.put)
                yield self._receive(queue.get())
        finally:
            self._abort()

    async def async_events(self) -> AsyncGenerator[JobEvent, None]:
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[JobEvent] = asyncio.Queue()

        def put(event: JobEvent) -> None:
            with contextlib.suppress(RuntimeError):  # An aborted job's last delta may come after the loop has closed.
                loop.call_soon_threadsafe(queue.put_nowait, event)

        try:
            while self._num_finished < self._num_jobs:
                while self._should_start_more():
                    await asyncio.to_thread(self._start_more, put)
                yield self._receive(await queue.get())
        finally:
            self._abort()

    def _should_start_more(self) -> bool:
        """Jobs start in groups of --max-num-seqs. The next group starts once at most one group's worth is left."""
        num_unfinished = self._num_started - self._num_finished
        return self._num_started < self._num_jobs and num_unfinished <= self._group_size and self._has_room_for_images()

    def _has_room_for_images(self) -> bool:
        return sum(self._image_bytes.values()) < MAX_IMAGE_BYTES

    def _start_more(self, put: Callable[[JobEvent], None]) -> None:
        """Starts the next group of jobs. It blocks while it tokenises their prompts and compiles their grammars."""
        group = range(self._num_started, min(self._num_jobs, self._num_started + self._group_size))
        jobs: dict[int, GenerationJob] = {}
        for index in group:
            if self._is_aborted:
                return
            if not self._has_room_for_images():
                break
            self._num_started += 1
            try:
                jobs[index] = self._job_makers[index]()
            except (RequestError, EngineError) as error:
                put((index, error))
                continue
            if jobs[index].prompt.images:
                self._image_bytes[index] = jobs[index].prompt.image_bytes
        indices = list(jobs)
        self._prompts_to_report |= jobs

        def deliver(position: int, delta: Output | JobError) -> None:
            put((indices[position], delta))

        refused: set[int] = set()

        def refuse(position: int, error: RequestError) -> None:
            refused.add(indices[position])
            deliver(position, error)

        try:
            abort = self._service.start(list(jobs.values()), deliver, self._is_streamed, self._parent_id, refuse)
        except EngineError as error:
            for index in jobs.keys() - refused:
                put((index, error))
            return
        with self._lock:
            self._aborts |= dict.fromkeys(indices, abort)
        if self._is_aborted:
            abort()

    def _receive(self, event: JobEvent) -> JobEvent:
        """Gives a job's first delta its prompt's tokens, and forgets a job that has ended."""
        index, delta = event
        if isinstance(delta, Output) and delta.prompt_progress:
            return event
        job = self._prompts_to_report.pop(index, None)
        if isinstance(delta, Output) and job:
            delta.prompt_token_ids = job.prompt.tokens.tolist()
            delta.prompt_logprobs = list(delta.prompt_logprobs)
        if not isinstance(delta, Output) or delta.finish_reason is not None:
            self._num_finished += 1
            self._image_bytes.pop(index, None)
            self._aborts.pop(index, None)
        return event

    def _abort(self) -> None:
        with self._lock:
            self._is_aborted = True
            aborts = set(self._aborts.values())
        for abort in aborts:
            abort()
