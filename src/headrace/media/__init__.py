"""From a URL in a request to pixels."""
