"""A plan says what is sharded: it maps the paths of modules to their roles.

`roles.py` has the roles, which are data. `apply.py` checks a plan against a model and applies it,
with the modules in `blocks.py`, `attention.py` and `norms.py`. Nothing here knows of transformers.
"""
