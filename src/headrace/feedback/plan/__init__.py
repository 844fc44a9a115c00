"""`headrace plan`: capacity planning, by running the real router, schedulers and caches over a cost model."""
