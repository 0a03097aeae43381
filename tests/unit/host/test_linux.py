"""Aliquot must run on a Python that was built against an old glibc."""

import ast
import fcntl
import os
import re
import resource
import select
import subprocess
from pathlib import Path

import pytest

import aliquot
from aliquot.host import linux

# What conda-forge's Python 3.12.3 lacks of Debian's 3.11, and what later Pythons add on the same terms.
DEPENDS_ON_THE_BUILD = re.compile(
    r"""os\.(O_PATH|O_TMPFILE|P_PIDFD|SEEK_DATA|SEEK_HOLE|(GRND|MFD|RWF|CLONE|PIDFD|TFD)_.*)
    |os\.(pidfd_.*|memfd_create|getrandom|copy_file_range|setns|unshare|timerfd_.*)
    |fcntl\.F_(OFD_.*|.*SEAL.*|.ETPIPE_SZ)
    |resource\.(prlimit|RLIMIT_RTTIME)
    |signal\.pidfd_send_signal
    |socket\.(AF_ALG|AF_VSOCK|IPPROTO_MPTCP|IP_BIND_ADDRESS_NO_PORT|MSG_FASTOPEN|SO_INCOMING_CPU)
    |socket\.TCP_(FASTOPEN|NOTSENT_LOWAT|USER_TIMEOUT)
    |select\.EPOLLEXCLUSIVE
    |mmap\.MADV_(FREE|HUGEPAGE|NOHUGEPAGE)
    |time\.CLOCK_(BOOTTIME|TAI)""",
    re.VERBOSE,
)


def names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_the_source_uses_no_name_that_depends_on_how_python_was_built():
    used = {
        name for path in Path(aliquot.__file__).parent.rglob("*.py") for name in names_in(path.read_bytes())
    }
    assert "fcntl.flock" in used
    assert not set(filter(DEPENDS_ON_THE_BUILD.fullmatch, used)), "add them to aliquot.host.linux"


@pytest.mark.parametrize(
    ("module", "name"), [(fcntl, "F_OFD_GETLK"), (fcntl, "F_OFD_SETLK"), (os, "O_PATH"), (os, "O_TMPFILE")]
)
def test_a_number_is_that_of_the_c_headers(module, name):
    if not hasattr(module, name):
        pytest.skip("this Python has nothing to compare it with")
    assert getattr(linux, name) == getattr(module, name)


def test_another_process_is_limited_and_seen_to_end():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        inherited, mark = resource.getrlimit(resource.RLIMIT_RSS), (1 << 61, 1 << 62)
        assert linux.prlimit(child.pid, resource.RLIMIT_RSS, mark) == inherited
        assert linux.prlimit(child.pid, resource.RLIMIT_RSS) == mark
        with os.fdopen(linux.pidfd_open(child.pid)) as ended:
            assert not select.select([ended], [], [], 0)[0]
            child.stdin.close()
            assert select.select([ended], [], [], 60)[0]
    with pytest.raises(ProcessLookupError):
        linux.prlimit(child.pid, resource.RLIMIT_RSS)
    with pytest.raises(ProcessLookupError):
        linux.pidfd_open(child.pid)
