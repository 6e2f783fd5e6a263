"""Tokenizers, chat templates and streaming decode."""
