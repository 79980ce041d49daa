"""Training as a job: run directories in a store, and the launchers."""
