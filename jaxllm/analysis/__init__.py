"""Looking at a model: planning, timing, verifying, inspecting and evaluating it."""
