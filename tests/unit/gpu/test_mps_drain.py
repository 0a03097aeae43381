import os
import socket
from contextlib import closing

import pytest

from aliquot.gpu.mps_drain import drain


@pytest.fixture
def listen(tmp_path, monkeypatch):
    """Makes a member's socket that never answers. A relative name keeps its address short."""
    monkeypatch.chdir(tmp_path)
    with closing(socket.socket(socket.AF_UNIX)) as listener:

        def at(name):
            listener.bind(name)
            listener.listen()
            listener.setblocking(False)
            return listener

        yield at


@pytest.mark.parametrize(("pid", "heard"), [(os.getpid, b"\n"), (os.getppid, b"")])
def test_only_the_named_processes_are_asked_and_a_silent_one_has_not_drained(tmp_path, listen, pid, heard):
    listener = listen("member-1")
    assert drain(tmp_path, [pid()], 0.01) == set()
    with listener.accept()[0] as caller:
        assert caller.recv(1) == heard


def test_links_and_other_files_in_the_pipe_folder_are_passed_over(tmp_path, listen):
    listener = listen("elsewhere")
    (tmp_path / "member-1").symlink_to("elsewhere")
    os.mkfifo(tmp_path / "member-2")
    assert drain(tmp_path, [os.getpid()], 0.01) == set()
    with pytest.raises(BlockingIOError):
        listener.accept()
