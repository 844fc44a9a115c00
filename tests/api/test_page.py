"""The page at `/`, driven in a real browser against the toy. The server has a key, and is behind a proxy's prefix."""

import base64
import contextlib
import hashlib
import io
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.hosting import serve_in_thread
from headrace.api.page import FOLDER
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from standins.dialogues import COLORS
from standins.scripts import scripted
from tests.api.support import eventually, stepped
from tests.support import counter, give_up

KEY = "sésame"
PREFIX = "/models/toy/"
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
WAIT_MS = 60_000
# Sends an element a paste or a drop event that carries a file.
HAND_OVER_FILE = """(target, [kind, type, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt(0))], "file", { type }));
    const fields = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
    target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, fields) : new DragEvent(kind, fields));
}"""


@contextlib.contextmanager
def reverse_proxy(upstream):
    """Forwards the paths under PREFIX without it, and like nginx gives the upstream's own address as the Host."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(PREFIX):
                self.send_error(404)
                return
            path = self.path.removeprefix(PREFIX)
            headers = [(name, value.encode("latin-1")) for name, value in self.headers.items() if name != "Host"]
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with http.stream(self.command, path, headers=headers, content=body) as response:
                self.send_response_only(response.status_code)
                for name, value in response.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                for piece in response.iter_raw():
                    self.wfile.write(piece)

        def handle(self):
            with contextlib.suppress(OSError, httpx.HTTPError):  # The browser has left.
                super().handle()

        do_GET = do_POST = forward

    with (
        httpx.Client(base_url=upstream, trust_env=False, timeout=60) as http,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, kwargs=dict(poll_interval=0.01)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        finally:
            proxy.shutdown()


@pytest.fixture(scope="module")
def browser(pytestconfig):
    executable = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not executable:
        give_up(pytestconfig, "chromium")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def toy(browser):
    return LocalService(TOY, Options(max_model_len=4000, max_num_batched_tokens=512), "<b>toy")


@pytest.fixture(scope="module")
def page_url(toy):
    with serve_in_thread(toy, KEY) as url, reverse_proxy(url) as page_url:
        yield page_url


@pytest.fixture(scope="module")
def tab(browser, page_url):
    """The page, once a user has given the key and asked for greedy sampling. `tab.faults` lists what must not be."""
    tab = browser.new_page(viewport=dict(width=1100, height=700), permissions=["clipboard-read", "clipboard-write"])
    tab.set_default_timeout(WAIT_MS)
    tab.faults = []
    tab.on("pageerror", lambda error: tab.faults.append(error))
    tab.on("request", lambda request: request.url.startswith((page_url, "data:")) or tab.faults.append(request.url))
    # The browser also logs each refusal of the Content-Security-Policy, and each file that it cannot load.
    tab.on("console", lambda message: re.search("status of 40[01]", message.text) or tab.faults.append(message.text))
    tab.goto(page_url)
    tab.get_by_label("API key", exact=True).fill("wrong")
    tab.keyboard.press("Enter")
    expect(tab.get_by_text("did not accept that key")).to_be_visible()
    tab.get_by_label("API key", exact=True).fill(KEY)
    tab.keyboard.press("Enter")
    expect(tab.locator("#model")).to_have_text("<b>toy")
    tab.get_by_role("button", name="Settings").click()
    tab.get_by_label("Temperature").fill("0")
    tab.keyboard.press("Enter")
    yield tab
    tab.close()


@pytest.fixture
def page(tab):
    press(tab, "New chat")
    yield tab
    faults = tab.faults.copy()
    tab.faults.clear()
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.press("Enter")


def say(page, text):
    """Sends a message from the keyboard, and returns its turn."""
    turn = page.locator(".turn").nth(page.locator(".turn").count())
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return turn


def answer(turn):
    expect(turn).to_have_attribute("data-state", "stop")
    return turn.locator(".answer").inner_text()


def png(color):
    file = io.BytesIO()
    Image.new("RGB", (56, 56), COLORS[color]).save(file, "PNG")
    return file.getvalue()


def test_a_chat_has_its_history_folds_the_reasoning_and_survives_a_reload(page):
    assert answer(say(page, "The code is 90210. the cat")) == "Noted."
    page.reload()
    turn = say(page, "What is the code?")
    assert answer(turn) == "It is 90210."
    assert re.search(r"\d tokens/s · \d+ tokens · prompt of \d+ \(\d+ cached\)", turn.locator(".speed").inner_text())
    expect(turn.get_by_text("It was given earlier.")).to_be_hidden()
    turn.locator("summary").press("Enter")
    expect(turn.get_by_text("It was given earlier.")).to_be_visible()


def test_stopping_aborts_the_request_and_a_retry_replaces_the_reply(page, toy):
    def num_aborted():
        return counter(toy.metrics.registry, "vllm:request_success_total", finished_reason="abort")

    before = num_aborted()
    with scripted(toy, lambda _: "Hm.</think>" + "the river " * 1000), stepped(toy) as step:
        turn = say(page, "Count to 5.")
        step(10)
        expect(turn.locator(".answer")).to_contain_text("river")
        page.keyboard.press("Escape")
        expect(turn.get_by_text("Stopped.")).to_be_visible()
        eventually(lambda: step(1) or num_aborted() > before)
    press(page, "Retry")
    assert answer(turn) == "1 2 3 4 5" and page.locator(".turn").count() == 1


@pytest.mark.parametrize(("way", "color"), [("file", "red"), ("paste", "green"), ("drop", "blue")])
def test_the_model_sees_an_image(page, way, color):
    if way == "file":
        with page.expect_file_chooser() as chooser:
            press(page, "Add image")
        chooser.value.set_files({"name": "image.png", "mimeType": "image/png", "buffer": png(color)})
    else:
        page.get_by_label("Message").evaluate(HAND_OVER_FILE, [way, "image/png", base64.b64encode(png(color)).decode()])
    expect(page.get_by_alt_text("Image 1")).to_be_visible()
    assert answer(say(page, "What colour is this?")) == f"It is {color}."


def test_a_refused_message_is_explained_and_does_not_spoil_the_next(page):
    page.get_by_label("Message").evaluate(HAND_OVER_FILE, ["drop", "application/pdf", "AAAA"])
    expect(page.get_by_text("Cannot attach file: it is not an image.")).to_be_visible()
    refused = say(page, "river " * 5000)
    expect(refused.get_by_role("alert")).to_contain_text("maximum context length is 4000 tokens")
    assert answer(say(page, "Count to 3.")) == "1 2 3"
    press(page, "Edit")
    expect(page.get_by_label("Message")).to_have_value("Count to 3.")


def test_a_long_prefill_advances_in_the_chat_and_in_the_live_view(page, toy):
    with scripted(toy, lambda _: "Hm.</think>Read."), stepped(toy) as step:
        turn = say(page, "stone " * 1500)
        for processed in (r"51\d", r"1,02\d"):  # Each chunk has 512 tokens, and the first few may be cached.
            step(1)
            progress = re.compile(rf"(?<![\d,]){processed} of 1,5\d\d tokens.* about .* left")
            expect(turn.locator(".prefill")).to_contain_text(progress)
        expect(page.locator("#requests")).to_contain_text(progress)
        assert turn.locator("progress").evaluate("bar => bar.position") == pytest.approx(2 / 3, abs=0.03)
        server = page.locator("#server").inner_text()
        assert "1 running, 0 waiting" in server and "stone" not in server
        assert re.search(r"Weights\s+\d.\d MB", server)
    assert answer(turn) == "Read."


def test_markdown_is_rendered_and_all_else_stays_text(page, toy):
    tag = '<img src="x" onerror="document.title = 1">'
    reply = (
        f"{tag}</think>**bold** {tag} [script](javascript:alert(1)) [local](/status) [link](https://a.invalid/)\n\n"
        f'![picture {tag}](https://a.invalid/secret.png)\n\n| a |\n|--:|\n| 1 |\n\n```"><i>\n{tag}\n```'
    )
    with scripted(toy, lambda _: reply):
        turn = say(page, f"**{tag}**")
        text = answer(turn)
    assert text.count(tag) == 3 and "[script](javascript:alert(1))" in text
    assert turn.locator(".user").inner_text() == f"**{tag}**" and turn.locator(".reasoning p").text_content() == tag
    assert turn.locator("img, i").count() == 0 and turn.locator("strong").all_inner_texts() == ["bold"]
    links = turn.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert links == ["https://a.invalid/", "https://a.invalid/secret.png"]
    expect(turn.locator("td")).to_have_css("text-align", "right")
    turn.locator("figure button").press("Enter")
    expect(turn.locator("figure button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"{tag}\n"


def test_a_phone_in_the_dark_has_both_views_and_no_sideways_scrolling(page, toy):
    page.set_viewport_size(dict(width=360, height=640))
    page.emulate_media(color_scheme="dark")
    with scripted(toy, lambda _: f"Hm.</think>{'x' * 80}\n\n    {'y' * 80}"):
        answer(say(page, "z" * 80))
    assert page.locator("html, #scroller").evaluate_all("all => all.every((box) => box.scrollWidth <= 360)")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 24, 27)")
    expect(page.get_by_text("Prefix cache hits")).to_be_hidden()
    press(page, "Server")
    expect(page.get_by_text("Prefix cache hits")).to_be_visible()
    page.set_viewport_size(dict(width=1100, height=700))


def test_the_page_is_sent_with_its_policy_and_the_vendored_library_is_the_stated_one(http):
    for path in ("/", "/static/index.html"):
        assert "default-src 'none'; script-src 'self';" in http.get(path).headers["content-security-policy"]
    assert http.get("/static/%2e%2e/page.py").status_code == 404
    library = http.get("/static/vendor/markdown-it.umd.min.js").content
    assert hashlib.sha256(library).hexdigest() in (FOLDER / "vendor/README.md").read_text()
