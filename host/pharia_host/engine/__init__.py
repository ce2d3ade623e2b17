"""The step loop, in a process of its own. The only importer of torch and transformers."""
