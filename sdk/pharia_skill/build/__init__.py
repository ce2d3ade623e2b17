"""From a skill's source to a component. The skill is imported only inside WebAssembly."""
