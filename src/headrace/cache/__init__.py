"""The KV cache manager, the prefix cache with its radix tree, and the disk cache. None of them holds a tensor."""
