"""Soaks a server with many connections, of which some disconnect or send malformed requests.

It then measures how quickly the server rejects a request past each of its limits.
"""

import argparse
import asyncio
import contextlib
import json
import random
import time
from collections import Counter
from typing import Any

from PIL import Image

from benchmarks import servers
from benchmarks.memory import metric
from benchmarks.report import print_table
from headrace.core.sizes import format_size
from headrace.core.system import usable_threads
from standins import TOY
from standins.dialogues import COLORS
from standins.media import data_url, encode_image, image_file, video_file

Body = dict[str, Any]
CHAT = "/v1/chat/completions"
TOOLS = [{"name": "add", "input_schema": {"type": "object"}}]
# These are read after the soak. A leak would keep one of them from returning to its idle value.
IDLE_METRICS = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "headrace:open_requests",
    "headrace:held_request_bytes",
    "process_open_fds",
)


def user(*content: Body | str) -> list[Body]:
    """Returns a conversation of one user message."""
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return [{"role": "user", "content": parts}]


def media_part(data: bytes, kind: str = "image_url") -> Body:
    return {"type": kind, kind: {"url": data_url(data)}}


def valid_request(rng: random.Random) -> tuple[str, Body, str]:
    """Returns a route, a body, and text that the toy's unstreamed response must contain."""
    count = rng.randint(2, 12)
    color = rng.choice(list(COLORS))
    size = rng.randint(80, 140)
    counting = " ".join(map(str, range(1, count + 1)))
    route, body, expected = rng.choice(
        [
            (CHAT, {"messages": user(f"Count to {count}.")}, f'"{counting}"'),
            (CHAT, {"messages": user("Hello"), "structured_outputs": {"regex": f"x{{{count}}}"}}, f'"{"x" * count}"'),
            (CHAT, {"messages": user(media_part(image_file(color, (size, 90))), "What colour is this?")}, color),
            ("/v1/messages", {"messages": user(f"Add {size} and 345."), "tools": TOOLS}, f'{{"a":{size},"b":345}}'),
            ("/v1/responses", {"input": f"Count to {count}."}, f'"{counting}"'),
        ]
    )
    return route, body | {"temperature": 0, "cache_salt": str(rng.randrange(1000))}, expected


async def send_raw(port: int, data: bytes, disconnect_after: float | None = None) -> bytes:
    """Sends bytes and returns the response. With `disconnect_after`, it waits that long and reads nothing."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data)
        if disconnect_after is None:
            return await reader.read()
        await asyncio.sleep(disconnect_after)
        return b""
    finally:
        writer.transport.abort()


def http_post(route: str, body: bytes) -> bytes:
    headers = f"POST {route} HTTP/1.1\r\nHost: t\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return headers.encode() + body


async def run_client(port: int, rng: random.Random, deadline: float, outcomes: Counter[str]) -> None:
    """Sends requests until the deadline. Half are valid, a quarter are abandoned, and a quarter are malformed."""
    while time.monotonic() < deadline:
        route, fields, expected = valid_request(rng)
        body = json.dumps(fields).encode()
        roll = rng.random()
        if roll < 0.5:
            response = await send_raw(port, http_post(route, body))
            is_right = expected.encode() in response
            outcomes["Well formed, and right" if is_right else f"WRONG: {response[-300:]!r}"] += 1
        elif roll < 0.75:
            endless = fields | {"stream": rng.random() < 0.7, "ignore_eos": True, "n": rng.choice([1, 3])}
            data = http_post(route, json.dumps(endless).encode())
            length = rng.choice([None, None, rng.randrange(len(data))])  # A third are cut off while they are sent.
            await send_raw(port, data[:length], disconnect_after=rng.random())
            outcomes["Hung up"] += 1
        else:
            position = rng.randrange(len(body))
            truncated = body[:position]
            corrupted = truncated + rng.randbytes(3) + body[position + 3 :]
            body = rng.choice([truncated, corrupted, b"[" * 9999])
            with contextlib.suppress(ConnectionError):
                response = await send_raw(port, rng.choice([http_post(route, body), body + b"\r\n\r\n"]))
                status = response[9:12].decode()
                outcomes[f"Malformed, and answered {status}"] += 1


async def soak(server: servers.Server, seconds: float, connections: int) -> None:
    outcomes = Counter[str]()
    deadline = time.monotonic() + seconds
    port = server.client.base_url.port or 0
    clients = asyncio.gather(
        *(run_client(port, random.Random(seed), deadline, outcomes) for seed in range(connections))
    )
    memory = []
    while not clients.done():
        await asyncio.wait([clients], timeout=seconds / 5)
        memory.append(await asyncio.to_thread(metric, server, "process_resident_memory_bytes"))
    await clients
    await asyncio.sleep(2)
    rows: list[tuple[str, object]] = [(name, f"{count:,}") for name, count in sorted(outcomes.items())]
    rows.append(("Resident memory, at each fifth and at the end", ", ".join(format_size(int(size)) for size in memory)))
    rows += [(name, metric(server, name)) for name in IDLE_METRICS]
    print_table([f"{connections} connections for {seconds:.0f} s", ""], rows)


def time_rejections(server: servers.Server) -> None:
    small_image = Image.new("RGB", (16, 16))
    hello = {"messages": user("Hello")}
    schema = {"enum": [str(number) for number in range(50_000)]}
    long_video = video_file([small_image] * 602, 1)
    dense_video = video_file([small_image] * 40_001, 100, codec="mpeg4")
    cases: dict[str, Body | bytes] = {
        "Body": b" " * 64_000_001,
        "Nesting": hello | {"chat_template_kwargs": {"a": json.loads("[" * 70 + "]" * 70)}},
        "Nesting, far past it": b'{"messages": ' + b"[" * 10_000_000,
        "Context": {"messages": user("the cat " * 7_000_000)},
        "Messages": {"messages": user("a") * 20_001},
        "Tools": hello | {"tools": [{"function": {"name": "a"}}] * 2049},
        "Schema": hello | {"structured_outputs": {"json": schema}},
        "n": hello | {"n": 1025},
        "Images": {"messages": user(*[media_part(encode_image(small_image, "PNG"))] * 1025)},
        "Pixels": {"messages": user(media_part(encode_image(Image.new("1", (9000, 9000)), "PNG")))},
        "A video's seconds": {"messages": user(media_part(long_video, "video_url"))},
        "A video's frames": {"messages": user(media_part(dense_video, "video_url"))},
    }
    rows = []
    for name, body in cases.items():
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        start = time.perf_counter()
        response = server.client.post(CHAT, content=data, headers={"Connection": "keep-alive"})
        seconds = time.perf_counter() - start
        rows.append([name, response.status_code, f"{seconds:.2f}", response.json()["error"]["message"][:90]])
    print_table(["Past the limit on", "Status", "Seconds", "Message"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--connections", type=int, default=200)
    arguments = parser.parse_args()
    with servers.headrace(TOY, usable_threads(), "--memory", "700MB", "--max-model-len", "131072") as server:
        asyncio.run(soak(server, arguments.seconds, arguments.connections))
        time_rejections(server)


if __name__ == "__main__":
    main()
