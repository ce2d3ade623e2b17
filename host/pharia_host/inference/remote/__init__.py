"""Models on another server, such as vLLM, SGLang, llama-server or Ollama."""
