"""Prefill and decode, and the engine that schedules them."""
