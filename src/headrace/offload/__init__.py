"""Expert offloading: routed experts stay on disk, and a cache in memory holds those that are likely to be used."""
