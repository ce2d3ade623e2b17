"""Everything that a model is asked, from the request to the checked reply.

A request runs from the top down. `service` finds the model, which `loading` has made. For a local
chat, `local` has `plan` and `prompt` prepare it, gives it to the engine, and passes the tokens
through `stream` and `verify`. `steering` joins in for quotes, confidence and `on_limit`. `remote`
does the same job with another server, and each other kind of model has a file of its own.
"""
