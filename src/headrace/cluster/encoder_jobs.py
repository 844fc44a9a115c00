"""The images that a front end has asked encode workers to encode, and to send to prefill or decode workers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from headrace.cluster import serialization
from headrace.cluster.messages import CancelEncode, EncodeDone, EncodeImage
from headrace.cluster.router import WorkerHandle
from headrace.comm.channel import Address
from headrace.core.multimodal import ImageInput

# An image goes to the same encode worker each time, whose encoder cache may have it, unless that worker's queue is
# longer than the shortest by more than this many image tokens.
MAX_QUEUE_IMBALANCE_TOKENS = 2048

Owner = TypeVar("Owner", bound=Hashable)  # A request that waits for an image.


@dataclass
class _EncoderJob(Generic[Owner]):
    image: ImageInput
    destination: Address
    owners: set[Owner] = field(default_factory=set)
    encoder: WorkerHandle | None = None  # This is None while no encode worker accepts requests.


class EncoderJobs(Generic[Owner]):
    """Keeps one job for each image and destination, however many requests wait for it."""

    def __init__(self, list_workers: Callable[[], Sequence[WorkerHandle]]) -> None:
        self._list_workers = list_workers
        self.pending: dict[tuple[bytes, Address], _EncoderJob[Owner]] = {}  # By image key and destination.

    def add(self, owner: Owner, image: ImageInput, destination: Address) -> None:
        job = self.pending.setdefault((image.key, destination), _EncoderJob(image, destination))
        job.owners.add(owner)
        if not job.encoder:
            self._assign(job)

    def finish(self, encoder: WorkerHandle, message: EncodeDone) -> set[Owner]:
        """Ends a job and returns its owners. A message from a worker that no longer has the job is ignored."""
        key = (message.key, message.destination)
        job = self.pending.get(key)
        if job is None or job.encoder is not encoder:
            return set()
        del self.pending[key]
        return job.owners

    def remove_owner(self, owner: Owner) -> None:
        """Takes an owner off all its jobs, and cancels those that no other owner waits for."""
        for key, job in list(self.pending.items()):
            job.owners.discard(owner)
            if not job.owners:
                del self.pending[key]
                if job.encoder:
                    job.encoder.link.send(CancelEncode(job.image.key, job.destination))

    def reassign(self) -> None:
        """Finds an encode worker for each job that has none. Call it whenever a worker has come or gone."""
        workers = self._list_workers()
        for job in self.pending.values():
            if job.encoder not in workers:
                self._assign(job)

    def _assign(self, job: _EncoderJob[Owner]) -> None:
        job.encoder = None
        encoders = [worker for worker in self._list_workers() if worker.role == "encode" and worker.accepts_requests]
        if not encoders:
            return
        queued_tokens = dict.fromkeys(encoders, 0)
        for other in self.pending.values():
            if other.encoder in queued_tokens:
                queued_tokens[other.encoder] += other.image.tokens
        max_tokens = min(queued_tokens.values()) + MAX_QUEUE_IMBALANCE_TOKENS
        candidates = [encoder for encoder in encoders if queued_tokens[encoder] <= max_tokens]
        # This is rendezvous hashing: every front end picks the same worker for the same image.
        job.encoder = max(candidates, key=lambda encoder: xxh3_64_intdigest(encoder.name.encode() + job.image.key))
        message = EncodeImage(serialization.image_header(job.image), job.destination)
        job.encoder.link.send(message, job.image.patches.tobytes())
