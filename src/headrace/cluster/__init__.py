"""Disaggregated serving: encode, prefill and decode on separate workers. docs/design.md describes the whole.

The code that makes decisions (`dispatcher`, `router`, `endpoint` and their parts) only sends and receives messages
over a `Link`, and has no threads, sockets or tensors. So the planner and the property tests can run it over a
simulated network.
"""
