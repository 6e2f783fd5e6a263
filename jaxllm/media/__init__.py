"""Images and video, from their files to their places in a prompt. Nothing here needs JAX."""
