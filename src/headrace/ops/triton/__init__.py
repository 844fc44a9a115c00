"""The `triton` back end. Each file has some ops beside their kernels; ops/reference says what they mean.

A launch may depend on a step's numbers of rows and spans and on its longest span, and on nothing else. Kernels read
all the rest from tables on the device. So a pass never waits for the device, and a captured one can be replayed.
"""
