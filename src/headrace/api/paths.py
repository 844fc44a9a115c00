"""The paths that need no API key."""

# The page's own files hold nothing about the server, and a browser cannot send a key when it opens them.
PAGE_FILES_PATH = "/static"
OPEN_PATHS = ("/", "/health", "/metrics", "/docs", "/openapi.json")


def is_open(path: str) -> bool:
    return path in OPEN_PATHS or path.startswith(f"{PAGE_FILES_PATH}/")
