"""From schemas, regexes and EBNF to grammars, and the final validation."""
