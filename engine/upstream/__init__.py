"""An engine that is another server: vLLM, SGLang, llama.cpp or Fairlane. Needs no torch."""
