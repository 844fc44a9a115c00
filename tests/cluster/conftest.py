import httpx
import pytest

from benchmarks.hosting import serve_in_thread
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from tests.cluster.traffic import LONG, converse


@pytest.fixture(scope="session")
def alone():
    """What one process replies without a cache or drafts: to the conversation, and to the long request."""
    with serve_in_thread(LocalService(TOY, Options(prefix_cache=False, speculate="off"))) as url:
        http = httpx.Client(base_url=url, trust_env=False, timeout=120)
        long = http.post("/v1/completions", json=LONG).json()["choices"][0]
        return converse(http)[0], long["logprobs"]["token_logprobs"]
