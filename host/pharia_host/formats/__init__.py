"""How each model family writes reasoning and tool calls."""
