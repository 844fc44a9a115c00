"""Pipeline parallelism: dividing the layers among stages, and running plans through those stages."""
