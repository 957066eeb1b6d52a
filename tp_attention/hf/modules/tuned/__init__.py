"""Faster twins of the hosted blocks, for the families in `architectures/families.py`.

A twin takes over the shards of the block that a plan has made, and only runs other code on them.
"""
