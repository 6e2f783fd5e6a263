"""The decoder, as Flax NNX modules that hold parameters and nothing else."""
