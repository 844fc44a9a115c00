"""Divides the tests among pytest-xdist's processes."""

import re

from xdist.scheduler import LoadFileScheduling

# The tests of each of these need one build of the kernels.
BUILDS = {
    "emulated": re.compile(r"tests/ops/(test_dispatch\.py|.*\[(qemu-|amx-model))"),
    "address sanitizer": re.compile(r"tests/ops/.*\[address on "),
    "thread sanitizer": re.compile(r"tests/ops/.*\[thread on "),
}


class ByFileOrBackend(LoadFileScheduling):
    """Keeps a file's tests in one process, but for those that need a special build of the kernels.

    Those go together, because a second process would be idle while the first compiled.
    """

    def _split_scope(self, nodeid):
        for name, pattern in BUILDS.items():
            if pattern.match(nodeid):
                return name
        return super()._split_scope(nodeid)
