"""From a JSON Schema, a regex or an EBNF grammar to rules for llguidance, and the final check."""
