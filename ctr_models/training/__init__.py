"""Training jobs, the backend interface, and the trainer of `Network` models."""
