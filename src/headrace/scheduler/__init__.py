"""The scheduler, which decides what runs in the next step."""
