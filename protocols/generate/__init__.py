"""vLLM's generate, which takes token ids, and the bodies that the render routes make for it."""
