"""Tells a running server's URL from a model's address on the hub. A MODEL argument may be either."""

import re

# Ollama writes `hf.co/` before a hub name, and a browser shows the whole address.
HUB_ADDRESS = re.compile(r"^(https?://)?(hf|huggingface)\.co/")


def is_server_url(model: str | None) -> bool:
    return model is not None and model.startswith(("http://", "https://")) and not HUB_ADDRESS.match(model)
