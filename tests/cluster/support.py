"""The real dispatcher, router and worker endpoints on a simulated network, around workers whose state is a hash."""

import random
from array import array
from functools import partial
from itertools import count

from headrace.cluster.dispatcher import Dispatcher
from headrace.cluster.endpoint import EndpointConfig, WorkerEndpoint
from headrace.cluster.kv_transfer import RemoteKVConnector
from headrace.cluster.messages import Address, KVChunk
from headrace.cluster.prefix_index import PrefixIndex
from headrace.cluster.remote_encoder import EncoderEndpoint, RemoteEncoder
from headrace.cluster.router import WorkerHandle
from headrace.core.multimodal import EncoderCache
from headrace.feedback.plan.network import SimulatedNetwork, SimulatedWorker, Timeline
from headrace.worker.encoder import VisionEncoder
from tests.engine.pictures import SIZES, Seeing, tower
from tests.engine.support import HYBRID, count_every_block, make_engine

STEP, PIECE, SILENCE, RESTART = 0.1, 0.03, 8, 3  # seconds


class Cluster:
    def __init__(self, encode=0, prefill=1, decode=1, fronts=1, blocks=200, layout=HYBRID, reuse=True, **engine):
        self.timeline, self.pieces, self.workers, self._serials = Timeline(), [], [], count(1)
        self.network = SimulatedNetwork(self.timeline, self._seconds_of, latency=0.002)
        self._settings = (
            dict(blocks=blocks, layout=layout, reuse=reuse, runner=Seeing, max_num_batched_tokens=100) | engine
        )
        self.layout, self._has_encode_workers = layout, encode > 0
        self.fronts = [Dispatcher("fake", map(f"{n}-{{}}".format, count()), reuse, encode > 0) for n in range(fronts)]
        self.front = self.fronts[0]
        for role in ["encode"] * encode + ["prefill"] * prefill + ["decode"] * decode:
            self.start(role)
        self.timeline.run()

    def start(self, role, identity=b"same"):
        name = f"{role}-{next(self._serials)}"
        process = SimulatedWorker(self.network, Address(name, 0), lambda: STEP, poll_seconds=0.1)
        process.role, encoder = role, VisionEncoder(tower, EncoderCache(max(SIZES)))
        if role == "encode":
            process.encoder, as_bytes = encoder, lambda key: array("i", encoder.embeddings[key]).tobytes()
            process.endpoint = process.stepper = EncoderEndpoint(encoder, as_bytes, identity, process.connect)
        else:
            remote_encoder = None
            if self._has_encode_workers:
                remote_encoder = RemoteEncoder(EncoderCache(max(SIZES)), identity, partial(array, "i"))
            connector = RemoteKVConnector()
            engine = make_engine(connectors=[connector], encoder=remote_encoder or encoder, **self._settings)
            chunk_bytes = {kind: self.layout.serialized_bytes(kind) for kind in self.layout.stored}
            config = EndpointConfig(identity, chunk_bytes, 2000)
            process.stepper = engine
            process.endpoint = WorkerEndpoint(
                engine, connector, config, process.connect, self.timeline.clock, None, remote_encoder
            )
        self.workers.append(process)
        for front in self.fronts:
            link, directory = self.network.connect(front, process.address), PrefixIndex(self.layout is HYBRID)
            front.add_worker(WorkerHandle(name, role, process.address, link, directory))
        return process

    def of(self, role):
        return [worker for worker in self.workers if worker.role == role]

    def kill(self, worker, noticed_after=0):
        """Its links close after `noticed_after` seconds, and later a new worker takes its place."""
        if worker.is_frozen:
            return

        def vanish():
            del self.network.listeners[worker.address]
            self.workers.remove(worker)
            for end in [end for end in self.network.open_links if end.owner is worker]:
                end.close()
            self.later(RESTART, lambda: self.start(worker.role))

        worker.is_frozen = True
        self.later(noticed_after, vanish)

    def stall(self, worker):
        self.kill(worker, SILENCE)

    def later(self, seconds, work):
        self.timeline.at(self.timeline.now + seconds, work)

    def run(self, until=lambda: False):
        limit = self.timeline.now + 3000
        self.timeline.run(lambda: until() or self.timeline.now > limit)
        assert self.timeline.now <= limit, "it made no progress"

    def serve(self, *clients):
        self.front.add([client.sent for client in clients])
        self.settle(clients)
        return clients[-1]

    def settle(self, clients):
        """Every reply is right, nothing is held anywhere, and each prefix index matches its worker's radix tree."""
        self.run()
        for client in clients:
            client.check()
        assert len(self.network.open_links) == 2 * sum(len(front.workers) for front in self.fronts)
        for front in self.fronts:
            assert not front.requests and not front.encoder_jobs.pending and not front._request_of_stage
            for member in front.workers.values():
                assert not member.unreported_tokens and not member.inflight_prefixes.pages
                assert member.load.requests == member.load.used_blocks == member.load.backlog == 0
                if member.role != "encode":
                    worker, true = self.network.listeners[member.address], PrefixIndex(self.layout is HYBRID)
                    count_every_block(worker.stepper)
                    assert not worker.endpoint.stages and not worker.endpoint.peers
                    assert not any(each.prompts or each.samplings for each in worker.endpoint.deserializers.values())
                    for change in worker.stepper.scheduler.cache.prefix_cache.contents():
                        true.apply(change)
                    assert vars(member.prefix_index) == vars(true)

    def metric(self, name):
        return self.front.metrics.registry.get_sample_value(name, {"model_name": "fake"})

    def computed(self, role):
        """Tokens, by each worker of a role."""
        plans = (worker.stepper.executor.runner.plans for worker in self.of(role))
        return [sum(len(span.tokens) for plan in own for span in plan.spans) for own in plans]

    def _seconds_of(self, message, payload):
        if isinstance(message, KVChunk):
            self.pieces.append((self.timeline.now, message))
        return PIECE * bool(payload)


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 8), k=length)
