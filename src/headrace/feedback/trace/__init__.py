"""`headrace trace`, a profiler that attributes a running server's time to ops, Python and waits."""
