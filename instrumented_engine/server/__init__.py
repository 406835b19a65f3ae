"""The engine behind an OpenAI-compatible API. HTTP and text are in one process, and the model in another."""
