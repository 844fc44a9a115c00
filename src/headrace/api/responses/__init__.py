"""OpenAI's Responses dialect, without stored state."""
