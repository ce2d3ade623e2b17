"""The types of `pharia:skill` that the `SkillHandler` and `MessageStream` globals speak.

They mirror the bindings that componentize-py generates, at the paths where upstream has them.
"""
