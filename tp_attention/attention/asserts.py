"""Refuse a bad input by its values, also where the host must not wait to read them.

This is the one file of the folder that uses a private name of torch's.
"""

import torch
from torch import Tensor


def refuse_if(is_wrong: Tensor, message: str, *, may_read: bool) -> None:
    """Raise a `ValueError` if the scalar `is_wrong` is true.

    Where the host may not read it, as in a compiled graph, the device asserts it instead.
    """
    if not may_read:
        torch._assert_async(~is_wrong, message)
    elif is_wrong:
        raise ValueError(message)
