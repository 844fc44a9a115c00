"""The real dispatcher, router and worker endpoints on a simulated network, around workers whose state is a hash."""

import random
from array import array
from functools import partial
from itertools import count

from headrace.cluster.dispatcher import Dispatcher
from headrace.cluster.endpoint import EndpointConfig, WorkerEndpoint
from headrace.cluster.kv_transfer import RemoteKVConnector
from headrace.cluster.messages import KVChunk
from headrace.cluster.prefix_index import PrefixIndex
from headrace.cluster.remote_encoder import EncoderEndpoint, RemoteEncoder
from headrace.cluster.router import WorkerHandle
from headrace.comm.channel import Address
from headrace.core.multimodal import EncoderCache
from headrace.feedback.plan.network import SimulatedNetwork, SimulatedWorker, Timeline
from headrace.worker.encoder import VisionEncoder
from tests.engine.pictures import SIZES, MultimodalHashRunner, fake_vision_tower
from tests.engine.support import HYBRID, count_every_block, make_engine

STEP_SECONDS = 0.1
PAYLOAD_SECONDS = 0.03  # The time to send a message that has a payload.
SILENCE_SECONDS = 8  # The time until a stalled worker's links are closed.
RESTART_SECONDS = 3


class Cluster:
    def __init__(self, encode=0, prefill=1, decode=1, fronts=1, blocks=200, layout=HYBRID, reuse=True, **engine):
        self.timeline = Timeline()
        self.pieces = []  # Every KVChunk that has been sent, with its time.
        self.workers = []
        self._serials = count(1)
        self.network = SimulatedNetwork(self.timeline, self._seconds_of, latency=0.002)
        self._settings = (
            dict(blocks=blocks, layout=layout, reuse=reuse, runner=MultimodalHashRunner, max_num_batched_tokens=100)
            | engine
        )
        self.layout = layout
        self._has_encode_workers = encode > 0
        self.fronts = [Dispatcher("fake", map(f"{n}-{{}}".format, count()), reuse, encode > 0) for n in range(fronts)]
        self.front = self.fronts[0]
        for role in ["encode"] * encode + ["prefill"] * prefill + ["decode"] * decode:
            self.start(role)
        self.timeline.run()

    def start(self, role, identity=b"same"):
        name = f"{role}-{next(self._serials)}"
        process = SimulatedWorker(self.network, Address(name, 0), lambda: STEP_SECONDS, poll_seconds=0.1)
        process.role = role
        encoder = VisionEncoder(fake_vision_tower, EncoderCache(max(SIZES)))
        if role == "encode":

            def as_bytes(key):
                return array("i", encoder.embeddings[key]).tobytes()

            process.encoder = encoder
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
            link = self.network.connect(front, process.address)
            prefix_index = PrefixIndex(self.layout is HYBRID)
            front.add_worker(WorkerHandle(name, role, process.address, link, prefix_index))
        return process

    def of(self, role):
        return [worker for worker in self.workers if worker.role == role]

    def kill(self, worker, noticed_after=0):
        """Freezes a worker. Its links close after `noticed_after` seconds, and later a new worker takes its place."""
        if worker.is_frozen:
            return

        def vanish():
            del self.network.listeners[worker.address]
            self.workers.remove(worker)
            for link in [link for link in self.network.open_links if link.owner is worker]:
                link.close()
            self.later(RESTART_SECONDS, lambda: self.start(worker.role))

        worker.is_frozen = True
        self.later(noticed_after, vanish)

    def stall(self, worker):
        self.kill(worker, SILENCE_SECONDS)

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
        """Runs until the cluster is idle, and checks it.

        Every output must be right, nothing may be held anywhere, and each prefix index must match its worker's radix
        tree.
        """
        self.run()
        for client in clients:
            client.check()
        assert len(self.network.open_links) == 2 * sum(len(front.workers) for front in self.fronts)
        for front in self.fronts:
            assert not front.requests and not front.encoder_jobs.pending and not front._request_of_stage
            for handle in front.workers.values():
                assert not handle.unreported_tokens and not handle.inflight_prefixes.pages
                assert handle.load.requests == handle.load.used_blocks == handle.load.backlog == 0
                if handle.role != "encode":
                    worker = self.network.listeners[handle.address]
                    expected_index = PrefixIndex(self.layout is HYBRID)
                    count_every_block(worker.stepper)
                    assert not worker.endpoint.stages and not worker.endpoint.peers
                    assert not any(each.prompts or each.samplings for each in worker.endpoint.deserializers.values())
                    for event in worker.stepper.scheduler.cache.prefix_cache.contents():
                        expected_index.apply(event)
                    assert vars(handle.prefix_index) == vars(expected_index)

    def metric(self, name):
        return self.front.metrics.registry.get_sample_value(name, {"model_name": "fake"})

    def computed(self, role):
        """Returns the number of tokens that each worker of a role has computed."""
        plans = (worker.stepper.executor.runner.plans for worker in self.of(role))
        return [sum(len(span.tokens) for plan in own for span in plan.spans) for own in plans]

    def _seconds_of(self, message, payload):
        if isinstance(message, KVChunk):
            self.pieces.append((self.timeline.now, message))
        return PAYLOAD_SECONDS if payload else 0.0


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 8), k=length)
