"""A server under many connections, some of which hang up or send rubbish; and how soon it enforces each limit."""

import argparse
import asyncio
import contextlib
import json
import random
import time
from collections import Counter
from typing import Any

import httpx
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


def user(*content: Body | str) -> list[Body]:
    return [{"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in content]}]


def shown(data: bytes, kind: str = "image_url") -> Body:
    return {"type": kind, kind: {"url": data_url(data)}}


def well_formed(source: random.Random) -> tuple[str, Body, str]:
    """A route, a body, and words that the toy's unstreamed reply must hold."""
    count, colour, size = source.randint(2, 12), source.choice(list(COLORS)), source.randint(80, 140)
    counting = " ".join(map(str, range(1, count + 1)))
    route, body, wanted = source.choice(
        [
            (CHAT, {"messages": user(f"Count to {count}.")}, f'"{counting}"'),
            (CHAT, {"messages": user("Hello"), "structured_outputs": {"regex": f"x{{{count}}}"}}, f'"{"x" * count}"'),
            (CHAT, {"messages": user(shown(image_file(colour, (size, 90))), "What colour is this?")}, colour),
            ("/v1/messages", {"messages": user(f"Add {size} and 345."), "tools": TOOLS}, f'{{"a":{size},"b":345}}'),
            ("/v1/responses", {"input": f"Count to {count}."}, f'"{counting}"'),
        ]
    )
    return route, body | {"temperature": 0, "cache_salt": str(source.randrange(1000))}, wanted


async def exchange(port: int, data: bytes, patience: float | None) -> bytes:
    """With `patience`, it hangs up after that long, and has read nothing."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data)
        if patience is None:
            return await reader.read()
        await asyncio.sleep(patience)
        return b""
    finally:
        writer.transport.abort()


def posted(route: str, body: bytes) -> bytes:
    return (
        f"POST {route} HTTP/1.1\r\nHost: t\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


async def connection(port: int, source: random.Random, until: float, seen: Counter[str]) -> None:
    while time.monotonic() < until:
        route, fields, wanted = well_formed(source)
        body, kind = json.dumps(fields).encode(), source.random()
        if kind < 0.5:
            response = await exchange(port, posted(route, body), None)
            seen["Well formed, and right" if wanted.encode() in response else f"WRONG: {response[-300:]!r}"] += 1
        elif kind < 0.75:
            endless = fields | {"stream": source.random() < 0.7, "ignore_eos": True, "n": source.choice([1, 3])}
            data = posted(route, json.dumps(endless).encode())
            await exchange(port, data[: source.choice([None, None, source.randrange(len(data))])], source.random())
            seen["Hung up"] += 1
        else:
            at = source.randrange(len(body))
            body = source.choice([body[:at], body[:at] + source.randbytes(3) + body[at + 3 :], b"[" * 9999])
            with contextlib.suppress(ConnectionError):
                response = await exchange(port, source.choice([posted(route, body), body + b"\r\n\r\n"]), None)
                seen[f"Malformed, and answered {response[9:12].decode()}"] += 1


async def soak(server: servers.Server, seconds: float, connections: int) -> None:
    seen, until, port = Counter[str](), time.monotonic() + seconds, server.client.base_url.port or 0
    work = asyncio.gather(*(connection(port, random.Random(n), until, seen) for n in range(connections)))
    memory = []
    while not work.done():
        await asyncio.wait([work], timeout=seconds / 5)
        memory.append(await asyncio.to_thread(metric, server, "process_resident_memory_bytes"))
    await work
    await asyncio.sleep(2)
    pools = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
    pools += "headrace:open_requests", "headrace:held_request_bytes", "process_open_fds"
    rows: list[tuple[str, object]] = [(name, f"{count:,}") for name, count in sorted(seen.items())]
    rows += [("Resident memory, at each fifth and at the end", ", ".join(format_size(int(size)) for size in memory))]
    print_table([f"{connections} connections for {seconds:.0f} s", ""], rows + [(n, metric(server, n)) for n in pools])


def limits(server: servers.Server) -> None:
    dot, hello = Image.new("RGB", (16, 16)), {"messages": user("Hello")}
    schema = {"enum": [str(number) for number in range(50_000)]}
    cases: dict[str, Body | bytes] = {
        "Body": b" " * 64_000_001,
        "Nesting": hello | {"chat_template_kwargs": {"a": json.loads("[" * 70 + "]" * 70)}},
        "Nesting, far past it": b'{"messages": ' + b"[" * 10_000_000,
        "Context": {"messages": user("the cat " * 7_000_000)},
        "Messages": {"messages": user("a") * 20_001},
        "Tools": hello | {"tools": [{"function": {"name": "a"}}] * 2049},
        "Schema": hello | {"structured_outputs": {"json": schema}},
        "n": hello | {"n": 1025},
        "Pictures": {"messages": user(*[shown(encode_image(dot, "PNG"))] * 1025)},
        "Pixels": {"messages": user(shown(encode_image(Image.new("1", (9000, 9000)), "PNG")))},
        "A video's seconds": {"messages": user(shown(video_file([dot] * 602, 1), "video_url"))},
        "A video's frames": {"messages": user(shown(video_file([dot] * 40_001, 100, codec="mpeg4"), "video_url"))},
    }
    rows = []
    for name, body in cases.items():
        data, started = body if isinstance(body, bytes) else json.dumps(body).encode(), time.perf_counter()
        response: httpx.Response = server.client.post(CHAT, content=data, headers={"Connection": "keep-alive"})
        rows.append(
            [
                name,
                response.status_code,
                f"{time.perf_counter() - started:.2f}",
                response.json()["error"]["message"][:90],
            ]
        )
    print_table(["Past the limit on", "Status", "Seconds", "Message"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--connections", type=int, default=200)
    arguments = parser.parse_args()
    with servers.headrace(TOY, usable_threads(), "--memory", "700MB", "--max-model-len", "131072") as server:
        asyncio.run(soak(server, arguments.seconds, arguments.connections))
        limits(server)


if __name__ == "__main__":
    main()
