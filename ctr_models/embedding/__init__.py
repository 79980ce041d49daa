"""Sharded embedding tables, their sparse optimizers, and the conversion of a batch to a network's inputs."""
