"""The native CPU back end: the Python side of the C++ kernels in native/."""
