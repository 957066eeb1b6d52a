"""One job at a time, on a file system without locks."""

import errno
from unittest import mock

import pytest

from tp_attention.launch import lock


@mock.patch.multiple(lock, _BEAT=0.02, _SILENCE=1.0)
@mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks"))
def test_a_second_job_is_refused_and_a_dead_ones_marker_is_not_in_the_way(flock, tmp_path):
    (tmp_path / ".out.running").write_text("a dead job's")
    with (
        (tmp_path / "out").open("a") as file,
        lock.locked(file, "here"),
        pytest.raises(OSError, match="another job"),
    ):
        lock.locked(file, "here").__enter__()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
