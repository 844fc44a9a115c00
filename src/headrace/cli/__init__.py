"""The commands. Only this package reads flags and the environment."""
