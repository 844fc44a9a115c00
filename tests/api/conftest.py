import anthropic
import httpx
import openai
import pytest

from benchmarks.hosting import serve_in_thread
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from tests.api.sdk_clients import APIS


@pytest.fixture(scope="session")
def service():
    return LocalService(TOY, Options(max_model_len=200_000), "toy")


@pytest.fixture(scope="session")
def url(service):
    with serve_in_thread(service) as url:
        yield url


@pytest.fixture(scope="session")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=60) as claude:
        yield claude


@pytest.fixture(scope="session")
def http(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        yield http


@pytest.fixture(params=[(name, stream) for name in APIS for stream in (False, True)], ids=str)
def session(request, client, claude):
    """A new conversation, in each API, streamed and not."""
    name, stream = request.param
    return APIS[name](claude if name == "messages" else client, stream)
