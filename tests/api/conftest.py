import threading

import httpx
import openai
import pytest

from headrace.api import server
from headrace.api.app import create_app
from headrace.core.options import Options
from headrace.feedback.trace.routes import Traceable
from headrace.service.service import Service
from standins import TOY


@pytest.fixture(scope="session")
def service():
    service = Service(TOY, Options(max_model_len=200_000), "toy")
    yield service
    service.close()


@pytest.fixture(scope="session")
def url(service):
    with server.bind("127.0.0.1", 0) as listener:
        listener.listen()
        running = server.create_server(Traceable(create_app(service), service), service)
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        running.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def http(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        yield http
