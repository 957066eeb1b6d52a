"""The check that a library has the names which we rely on."""

import re

import pytest
import torch

from tp_attention.optional import require_names


class UsersLinear(torch.nn.Linear):
    pass


@pytest.mark.parametrize(
    ("owner", "present", "name_of_owner"),
    [
        (torch.nn, "Linear", "torch.nn"),
        (torch.nn.Linear, "_apply", "Linear"),
        (UsersLinear(1, 1), "_parameters", "Linear"),
    ],
    ids=["module", "class", "instance of a subclass"],
)
def test_a_missing_name_is_reported_with_its_library_and_version(owner, present, name_of_owner):
    require_names(owner, present)
    message = f"torch {torch.__version__} has no {name_of_owner}._gone,"
    with pytest.raises(ImportError, match=re.escape(message)):
        require_names(owner, present, "_gone")
