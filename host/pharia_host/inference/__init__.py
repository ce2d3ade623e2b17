"""From model names to backends, and from requests to prompts, grammars and events."""
