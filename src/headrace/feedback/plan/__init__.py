"""What to buy: the real dispatcher, router, stations, schedulers and caches, run over a cost model."""
