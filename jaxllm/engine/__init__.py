"""Continuous batching: from requests to steps on the devices, and from sampled tokens to replies."""
