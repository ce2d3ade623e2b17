"""Amounts, dates and times as people write them.

A model that copies `1.897,05` or `12 March 2026` must be allowed to finish, or the mask would turn
its first characters into some other valid value. So `loosening` adds such spellings to a schema's
grammar, and the host writes the value that `source` says they mean.
"""
