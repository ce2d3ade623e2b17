"""What a skill has learnt from labelled cases, and how its calls are answered with that.

`signature` tells a skill's calls apart, `format` stores what each has learnt, and `serving` answers
with it: by a `head`, with `examples` or with an adapter, and then with a calibrated `confidence`.
"""
