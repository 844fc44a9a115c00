"""The `triton` back end. Each module has some ops beside their kernels, and ops/reference defines what they mean.

A launch may depend on a step's number of rows, its number of spans and its longest span, and on nothing else. Kernels
read everything else from tables on the device. So a forward pass never waits for the device, and it can be captured as
a CUDA graph and replayed.
"""
