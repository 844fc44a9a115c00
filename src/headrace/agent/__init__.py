"""The Infra Agent behind `headrace optimize` and `headrace mcp`.

A proposer suggests changes to the settings or the code. A judge, which proposers cannot edit, checks and benchmarks
each change. Every attempt is appended to a record, from which a run can be resumed.
"""
