import httpx
import pytest

from benchmarks.hosting import serve_in_thread
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY
from tests.cluster.traffic import LONG, converse


@pytest.fixture(scope="session")
def alone():
    """What one process generates without a prefix cache or drafts, which a cluster must match bit for bit.

    Returns the choices of `converse`, and the log-probabilities of the `LONG` request.
    """
    with serve_in_thread(LocalService(TOY, Options(prefix_cache=False, speculate="off"))) as url:
        http = httpx.Client(base_url=url, trust_env=False, timeout=120)
        long_choice = http.post("/v1/completions", json=LONG).json()["choices"][0]
        choices, _ = converse(http)
        return choices, long_choice["logprobs"]["token_logprobs"]
