"""Tests which prompts hit in the prefix cache and the disk cache. Every output is also checked to be right."""

import logging
import shutil
from array import array

import pytest
import xxhash

from headrace.cache import files
from headrace.cache.disk import DiskCache
from headrace.scheduler.scheduler import PATIENCE_STEPS
from tests.engine.support import ATTENTION_ONLY, HYBRID, Client, drain, flush_disk_cache, make_engine, metric, serve
from tests.support import random_tokens

LAYOUTS = pytest.mark.parametrize("layout", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention-only"])
PROMPT = random_tokens(1000)


def computed_tokens(engine):
    return sum(len(span.tokens) for plan in engine.executor.runner.plans for span in plan.spans)


def other(length, seed):
    """Returns tokens whose first differs from all of PROMPT's, and from the first for any other seed."""
    return [500 + seed, *random_tokens(length - 1, seed)]


@LAYOUTS
def test_cached_tokens_are_exactly_those_not_computed(layout):
    engine = make_engine(layout=layout, reuse=True)
    first = serve(engine, Client(PROMPT, 20))
    for prompt, min_cached_tokens in (
        (PROMPT + first.tokens + other(50, 1), 1019),  # A next turn hits all but the output's last token.
        (PROMPT, 992),  # The same prompt is sent again.
        (PROMPT[:995] + other(50, 2), 992),  # The template has rewritten the last tokens.
        (PROMPT[:970] + other(50, 3), 968),
        (PROMPT[:700] + other(50, 4), 448),  # The history was edited further back.
    ):
        before = computed_tokens(engine)
        client = serve(engine, Client(prompt, 1))
        assert min_cached_tokens <= client.cached_tokens == len(prompt) - (computed_tokens(engine) - before)
    assert metric(engine, "vllm:prefix_cache_hits_total") == metric(engine, "vllm:prompt_tokens_total") - (
        computed_tokens(engine) - 19
    )


def test_message_ends_get_snapshots():
    engine = make_engine(reuse=True)
    serve(engine, Client(PROMPT, 5, message_ends=[1, 301, 460, 997]))
    assert [serve(engine, Client(PROMPT[:end] + other(40, 1), 1)).cached_tokens for end in (998, 465, 305)] == [
        997,
        460,
        301,
    ]


@LAYOUTS
def test_a_shared_prefix_is_reused_by_the_third_request(layout):
    engine = make_engine(layout=layout, reuse=True)
    assert [serve(engine, Client(PROMPT[:480] + other(100, n), 3)).cached_tokens for n in range(3)][2] == 480


@LAYOUTS
def test_requests_that_arrive_together_compute_their_shared_prefix_once(layout):
    engine, clients = make_engine(200, layout, reuse=True), [Client(PROMPT[:700] + other(30, n), 1) for n in range(5)]
    serve(engine, *clients)
    assert [client.cached_tokens for client in clients] == [0, 700, 700, 700, 700]
    assert computed_tokens(engine) == 700 + 5 * 30


def test_requests_that_wait_for_a_shared_prefix_do_not_hold_up_others():
    engine, short = make_engine(3000, reuse=True), Client([7], 1)
    for client in [*(Client(PROMPT * 10, 1) for _ in range(40)), short]:
        engine.add_request(client.request)
    engine.step()
    engine.step()
    assert short.finish_reason == "length"


def test_a_request_goes_on_when_the_one_computing_its_prefix_is_cancelled():
    engine, computing, waiting = make_engine(reuse=True), Client(PROMPT, 1), Client(PROMPT, 1)
    engine.add_request(computing.request)
    engine.add_request(waiting.request)
    engine.step()
    engine.abort_request(computing.request)
    drain(engine)
    waiting.check()
    assert (waiting.cached_tokens, computed_tokens(engine)) == (512, 1000)


@LAYOUTS
def test_a_cancelled_prefill_keeps_its_work(layout):
    engine, cancelled = make_engine(layout=layout, reuse=True, max_num_batched_tokens=100), Client(PROMPT, 1)
    engine.add_request(cancelled.request)
    for _ in range(3):
        engine.step()
    engine.abort_request(cancelled.request)
    assert serve(engine, Client(PROMPT, 1)).cached_tokens == 300


@LAYOUTS
def test_salts_share_nothing_in_memory_on_disk_or_on_arrival(layout, tmp_path):
    engine = make_engine(200, layout, reuse=True, disk=(tmp_path, 10**9))
    together = [Client(PROMPT, 1, salt=salt) for salt in (b"a", b"b")]
    serve(engine, *together)
    flush_disk_cache(engine)
    later = [serve(engine, Client(PROMPT, 1, salt=salt)) for salt in (b"", b"a")]
    assert [client.cached_tokens > 0 for client in together + later] == [False, False, False, True]


def test_a_prompt_that_is_scored_is_computed_even_when_warm():
    engine = make_engine(reuse=True)
    serve(engine, Client(PROMPT, 1))
    assert serve(engine, Client(PROMPT, 1, prompt_logprobs=0)).cached_tokens == 0


def test_a_pool_with_room_for_one_sequence_still_continues_it():
    engine, history = make_engine(HYBRID.blocks_for(1100), reuse=True), list(PROMPT)
    for turn in range(3):
        client = serve(engine, Client(history, 10))
        assert client.cached_tokens == (len(history) - 21 if turn else 0)
        history += client.tokens + other(20, turn)


def test_live_conversations_outlast_their_own_old_snapshots():
    engine, histories = make_engine(3 * HYBRID.blocks_for(1400) + 12, reuse=True), [other(1000, n) for n in range(3)]
    for turn in range(8):
        for history in histories:
            cached = serve(engine, Client(history, 5)).cached_tokens
            assert turn == 0 or cached >= len(history) - 40 - 32
            history[-2:] = other(42, turn)


@pytest.mark.parametrize(("running_tokens", "kept"), [(100, True), (600, False)])
def test_a_newcomer_waits_a_while_before_it_evicts_a_live_conversation(running_tokens, kept):
    engine = make_engine(3 * HYBRID.blocks_for(1000) - 3, reuse=True)
    for _ in range(3):
        serve(engine, Client(PROMPT, 1))
    running, newcomer = Client(other(400, 2), running_tokens), Client(other(1400, 1), 1)
    engine.add_request(running.request)
    engine.add_request(newcomer.request)
    while not newcomer.updates:
        engine.step()
    assert len(running.tokens) == 100 if kept else PATIENCE_STEPS < len(running.tokens) < 300
    drain(engine)
    assert (serve(engine, Client(PROMPT, 1)).cached_tokens > 900) == kept


def restarted_engine(folder, layout=HYBRID, limit=10**9):
    """Returns a new engine whose disk cache is a folder in which an earlier engine has stored PROMPT."""
    engine = make_engine(layout=layout, reuse=True, disk=(folder, limit))
    serve(engine, Client(PROMPT, 5))
    flush_disk_cache(engine)
    return make_engine(layout=layout, reuse=True, disk=(folder, limit))


@LAYOUTS
def test_the_disk_survives_a_restart(layout, tmp_path):
    assert serve(restarted_engine(tmp_path, layout), Client(PROMPT, 5)).cached_tokens >= 960


@LAYOUTS
def test_the_disk_takes_what_memory_evicts(layout, tmp_path):
    hits = []
    for disk in (None, (tmp_path, 10**9)):
        engine = make_engine(30, layout, reuse=True, disk=disk)
        for prompt in (PROMPT, other(1700, 1), other(1700, 2)):
            serve(engine, Client(prompt, 5))
        hits.append(serve(engine, Client(PROMPT, 5)).cached_tokens)
    assert hits[0] < 500 and hits[1] >= 960


def flip_a_bit(path, others):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["page", "state"])
@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path, others: path.write_bytes(path.read_bytes()[:100]),
        lambda path, others: path.write_bytes(path.read_bytes() + b"more"),
        lambda path, others: path.write_bytes(next(data for name, data in others.items() if name != path)),
    ],
    ids=["corrupt", "torn", "too-long", "another-valid-file"],
)
def test_a_bad_file_is_a_miss_and_a_warning(tmp_path, caplog, kind, damage):
    engine, contents = restarted_engine(tmp_path), {path: path.read_bytes() for path in tmp_path.glob(f"*.{kind}")}
    for path in contents:
        damage(path, contents)
    assert serve(engine, Client(PROMPT, 5)).cached_tokens == 0
    assert "from the disk cache" in caplog.text
    assert engine.scheduler.cache.num_used_blocks == 0


def test_a_folder_that_is_deleted_under_a_running_server_fills_again(tmp_path):
    engine = make_engine(24, reuse=True, disk=(tmp_path / "cache", 10**9))
    hits = []
    for turn in range(4):
        hits.append(serve(engine, Client(PROMPT, 1)).cached_tokens)
        serve(engine, Client(other(1300, turn), 1))
        if turn == 1:
            shutil.rmtree(tmp_path / "cache")
    assert [hit > 900 for hit in hits] == [False, True, False, True]


def test_a_smaller_limit_after_a_restart_keeps_the_beginning_of_a_stored_prefix(tmp_path):
    restarted_engine(tmp_path, ATTENTION_ONLY)
    engine = make_engine(layout=ATTENTION_ONLY, reuse=True, disk=(tmp_path, 12 * files.FILE_SYSTEM_BLOCK_BYTES))
    assert serve(engine, Client(PROMPT, 1)).cached_tokens == 12 * 64


def test_a_queued_write_does_not_push_a_prefix_off_a_small_disk_while_it_is_read(tmp_path):
    engine = restarted_engine(tmp_path, limit=25 * files.FILE_SYSTEM_BLOCK_BYTES)
    assert serve(engine, Client(other(500, 1), 1), Client(PROMPT, 1)).cached_tokens > 900


def test_a_full_disk_costs_only_the_caching(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(files, "open", lambda *arguments, **options: open("/dev/full", "wb"), raising=False)  # noqa: PTH123, SIM115
    engine = restarted_engine(tmp_path)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "No space left" in caplog.text and list(tmp_path.iterdir()) == []
    assert [serve(engine, Client(PROMPT, 5)).cached_tokens for _ in range(2)] == [0, 992]


def test_the_size_limit_drops_the_oldest_and_leaves_other_files_alone(tmp_path, caplog):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    limit = 30 * files.FILE_SYSTEM_BLOCK_BYTES
    engine = restarted_engine(tmp_path, limit=limit)
    serve(engine, Client(other(1000, 1), 5))
    flush_disk_cache(engine)
    assert len(list(tmp_path.iterdir())) <= 30 + 2
    assert (tmp_path / "notes.txt").read_text() == "mine" and "2 files that are not the cache's" in caplog.text
    engine = make_engine(reuse=True, disk=(tmp_path, limit))
    assert [serve(engine, Client(prompt, 1)).cached_tokens for prompt in (other(1000, 1), PROMPT)] == [992, 0]


def test_version_1_of_the_files_has_not_changed(tmp_path):
    """Users' caches must keep opening. If this fails, raise files.VERSION and keep a reader for version 1."""
    folder = files.CacheFiles(tmp_path, 10**6)
    folder.write(name := files.FileName("0" * 32, 5, "ab" * 16, "page"), b"xyz")
    checksum = bytes.fromhex("bb1793eb32211039c1b48a241fd22fb5")
    assert (tmp_path / str(name)).read_bytes() == b"HEADRACE\1\0\0\0" + b"\xab" * 16 + b"\1\1\0xyz" + checksum
    restarted_engine(tmp_path / "cache")
    assert (tmp_path / "cache" / "19efd05dbd9645f1b73a14035c69720f-64-39ec8304d74b33b8e8245dbf63d93c86.page").exists()


def engine_on_ranks(folder, layout, rank_layout):
    """Returns an engine with this layout of ranks, which also reads the files that `restarted_engine` stores.

    Those have the legacy identity, under which the first release stored one rank's state.
    """
    disk = DiskCache(files.CacheFiles(folder, 10**9, rank_layout), repr(rank_layout).encode(), layout, b"fake")
    return make_engine(layout=layout, reuse=True, disk=disk)


@LAYOUTS
@pytest.mark.parametrize("rank_layout", [(2, 1, False), (1, 2, False), (1, 2, True)], ids=str)
def test_legacy_files_hit_only_on_the_ranks_that_wrote_them_and_others_leave_them_whole(tmp_path, layout, rank_layout):
    restarted_engine(tmp_path, layout)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    engine = engine_on_ranks(tmp_path, layout, rank_layout)
    assert serve(engine, Client(PROMPT, 5)).cached_tokens == 0
    flush_disk_cache(engine)
    assert all(path.read_bytes() == data for path, data in before.items())
    for each in (rank_layout, (1, 1, False)):
        assert serve(engine_on_ranks(tmp_path, layout, each), Client(PROMPT, 5)).cached_tokens >= 960


@pytest.mark.parametrize("header_was_read", [False, True])
def test_a_legacy_prefix_with_one_page_from_other_ranks_ends_before_that_page(tmp_path, header_was_read):
    restarted_engine(tmp_path, ATTENTION_ONLY)
    engine = engine_on_ranks(tmp_path, ATTENTION_ONLY, (1, 1, False))
    if header_was_read:
        assert engine.scheduler.connectors[0].disk.match(b"", array("i", PROMPT), 999).num_tokens >= 960
    path = sorted(tmp_path.iterdir(), key=lambda path: -path.stat().st_mtime_ns)[3]  # The first page is the newest.
    data = bytearray(path.read_bytes()[: -files.CHECKSUM_BYTES])
    data[files.HEADER.size] = 2
    path.write_bytes(data + xxhash.xxh3_128_digest(data))
    assert serve(engine, Client(PROMPT, 5)).cached_tokens == 3 * 64
    assert path.exists()
