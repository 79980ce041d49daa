"""Infers a draft spec from samples of raw files. The entry point is `draft.infer_spec`."""
