"""From prompts and options, however they arrive, to checked requests. Nothing here needs weights."""
