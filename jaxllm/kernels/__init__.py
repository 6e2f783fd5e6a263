"""Attention and matrix products: a file for each back end, and `choose`, which picks among them."""
