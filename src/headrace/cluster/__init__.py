"""Encode, prefill and decode on separate workers. docs/cluster.md describes the whole.

What decides (`dispatcher`, `router`, `station` and their parts) only sends and hears messages over a `Link`, and has no
threads, sockets or tensors. So the planner and the property tests run it over a simulated network.
"""
