"""Batch jobs: a file of prompts, and a file of results that a later run can continue."""
