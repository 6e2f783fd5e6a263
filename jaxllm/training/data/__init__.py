"""From data files to batches: records, their layouts, the token store and packing. Nothing here imports JAX."""
