"""However a program comes to the driver, it comes through the limiter."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from aliquot.core.allocations import Allocation
from aliquot.core.libraries import LIMITER, SIMULATED_DRIVER
from aliquot.core.quantities import GIB
from aliquot.core.shares import Share
from aliquot.limiter import environment
from native import build
from tests.integration.limiter.programs import compile_program
from tests.integration.limiter.tenants import ALIQUOT

CUDA, NVML = (SIMULATED_DRIVER / name for name in ("libcuda.so.1", "libnvidia-ml.so.1"))
LINKED = ("-DLINKED", CUDA, NVML)
PLUGIN = ("-DPLUGIN", "-shared", "-fPIC")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """With the system's compiler and libc, as users build."""

    @cache
    def compile_once(source, *flags):
        output = tmp_path_factory.mktemp("reach") / "built"
        command = ["cc", "-D_GNU_SOURCE", *build.header_flags(), Path(__file__).parent / "native" / source]
        subprocess.run([*command, *flags, "-o", output, "-ldl"], check=True)
        return output

    return compile_once


@pytest.fixture
def tenant(machine):
    """Runs a command as `aliquot run --memory 1Gi` does, without the wait for it. Returns what it printed."""
    grant = Allocation("run-0123456789ab", "test", {machine.node.cards()[0].uuid: Share(GIB)})
    machine.state.create_tenant(grant)
    environment.place_limiter(machine.state.tenant_folder(grant.tenant))

    def run(*command, **variables):
        inside = environment.tenant_environment(grant, machine.state, machine.node.environment() | variables)
        return subprocess.run(
            command, env=inside, stdout=subprocess.PIPE, text=True, timeout=60
        ).stdout.strip()

    return run


def test_without_a_share_the_greedy_program_is_free(machine, built):
    assert machine.node.run([built("greedy.c")]).stdout == "free\n"


@pytest.mark.parametrize(
    "how", ["plain", "deep", "deep lazy", "namespace", "namespace deep", "namespace again"]
)
@pytest.mark.parametrize("flags", [(), LINKED], ids=["dlsym", "linked"])
def test_a_plugin_is_held_however_it_is_loaded(tenant, built, how, flags):
    assert tenant(built("loader.c"), how, built("greedy.c", *PLUGIN, *flags)) == "held"


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"], ids=["RUNPATH", "RPATH"])
def test_a_deeply_bound_plugin_whose_dependency_finds_the_driver_by_its_own_path(
    machine, tenant, built, tags
):
    inner = built(
        "greedy.c", *PLUGIN, *LINKED, f"-Wl,{tags},-rpath,{machine.node.library_folder},-soname,built"
    )
    origin = f"-Wl,{tags},--no-as-needed,-rpath,$ORIGIN/../{inner.parent.name}"
    outer = built("loader.c", "-DLIBRARY", "-shared", "-fPIC", origin, inner)
    assert tenant(built("loader.c"), "deep", outer, LD_LIBRARY_PATH="") == "held\nown"


@pytest.mark.parametrize("how", ["deep total", "namespace total"])
def test_the_driver_itself_is_held_however_it_is_loaded(tenant, built, how):
    assert tenant(built("loader.c"), how, "libcuda.so.1") == "held"


@pytest.mark.parametrize("library", ["libc.so.6", "libm.so.6"])
def test_new_namespaces_stay_apart(tenant, built, library):
    assert tenant(built("loader.c"), "namespace twice", library) == "apart"


def test_the_programs_own_libc_knows_of_the_threads_in_another_namespace(tenant, built):
    """Otherwise it takes the loader's lock without atomic operations, which now and then hangs."""
    assert tenant(built("loader.c"), "namespace total threads", "libcuda.so.1") == "held\nknown"


def test_deep_binding_still_binds_deeply_and_loads_no_driver_that_is_not_needed(tenant, built):
    library = built("loader.c", "-DLIBRARY", "-shared", "-fPIC")
    assert tenant(built("loader.c"), "plain report", library) == "libc's\nno driver"
    assert tenant(built("loader.c"), "deep report", library) == "own\nno driver"


@pytest.mark.parametrize("how", ["plain", "deep"])
def test_the_loader_still_searches_the_callers_own_path(tenant, built, how):
    library = built("loader.c", "-DLIBRARY", "-shared", "-fPIC")
    assert tenant(built("loader.c", f"-Wl,-rpath,{library.parent}"), how, library.name) in ("own", "libc's")


@pytest.mark.parametrize("length", [0, 40, 100, 700])
def test_a_damaged_library_gets_the_loaders_own_error(machine, tenant, built, tmp_path, length):
    (damaged := tmp_path / "damaged.so").write_bytes(CUDA.read_bytes()[:length])
    command = [built("loader.c"), "deep", damaged]
    assert tenant(*command) == machine.node.run(command).stdout.strip()


@pytest.mark.parametrize("name", ["libcuda.so", "{folder}/libcuda.so.1"])
def test_the_driver_by_another_name(machine, tenant, built, name):
    assert tenant(built("greedy.c"), DRIVER=name.format(folder=machine.node.library_folder)) == "held"


def test_a_program_or_a_library_with_its_own_dlsym(tenant, built):
    assert tenant(built("greedy.c", "-DOWN_DLSYM", "-rdynamic")) == "held"
    tracer = built("greedy.c", "-DOWN_DLSYM", "-shared", "-fPIC")
    for order in ('"$0:$LD_PRELOAD"', '"$LD_PRELOAD:$0"'):
        assert tenant("sh", "-c", f'LD_PRELOAD={order} "$1"', tracer, built("greedy.c")) == "held"


@pytest.mark.parametrize("flags", [(), ("-Wl,-z,now",), ("-fno-plt",)], ids=["lazy", "now", "no PLT"])
def test_a_driver_that_is_preloaded_before_the_limiter_as_in_a_pod(machine, built, flags):
    variables = {"LD_PRELOAD": f"libcuda.so.1:libnvidia-ml.so.1:{LIMITER}", "CUDA_DEVICE_MEMORY_LIMIT": "1g"}
    assert machine.node.run([built("greedy.c", *LINKED, *flags)], env=variables).stdout == "held\n"


@pytest.mark.parametrize("flags", [(), ("-Wl,-z,now",), ("-fno-plt",)], ids=["lazy", "now", "no PLT"])
def test_glibc_that_is_preloaded_before_the_limiter_as_in_a_pod(machine, built, flags):
    variables = {"LD_PRELOAD": f"libdl.so.2:libc.so.6:{LIMITER}", "CUDA_DEVICE_MEMORY_LIMIT": "1g"}
    assert machine.node.run([built("greedy.c", *flags)], env=variables).stdout == "held\n"
    deeply = [built("loader.c", *flags), "deep", built("greedy.c", *PLUGIN, *LINKED)]
    assert machine.node.run(deeply, env=variables).stdout == "held\n"


WAYS = "execve execv execvp execvpe execl execle execlp fexecve execveat posix_spawn posix_spawnp"


@pytest.mark.parametrize("how", [*WAYS.split(), "vfork", "signal", "crash", "system", "popen"])
def test_a_child_with_an_emptied_environment(tenant, built, how):
    assert tenant(built("launcher.c"), how, built("greedy.c")) == "held"


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([program], env=bare)",
        "subprocess.run([program], env=bare, close_fds=False)",
        "os.environ['LD_PRELOAD'] = 'libm.so.6'; os.system(program)",
        "del os.environ['LD_PRELOAD']; ctypes.CDLL('libc.so.6').system(program.encode())",
    ],
)
def test_a_child_of_python(tenant, built, start):
    names = "program, bare = sys.argv[1], {'LD_LIBRARY_PATH': os.environ['LD_LIBRARY_PATH']}"
    script = f"import ctypes, os, subprocess, sys; {names}; {start}"
    assert tenant(sys.executable, "-c", script, built("greedy.c")) == "held"


def test_a_shell_command_stays_the_same_text(machine, tenant, built):
    command = [built("launcher.c"), "system", """printf '%s|' "$0" $# 'a'\\''b' "\\$HOME" '\n'"""]
    assert tenant(*command) == machine.node.run(command).stdout == "sh|0|a'b|$HOME|\n|"


@pytest.mark.parametrize(
    ("preload", "kept"),
    [
        ("", []),
        ("libm.so.6 libdl.so.2", ["libm.so.6", "libdl.so.2"]),
        ("libcuda.so.1:$LD_PRELOAD", ["libcuda.so.1"]),
        ("libc.so.6:$LD_PRELOAD", ["libc.so.6"]),
        (f"{LIMITER}:libm.so.6", ["libm.so.6"]),
    ],
    ids=["nothing", "libraries", "the driver", "glibc", "the limiter by hand"],
)
def test_a_script_that_sets_its_own_preload_keeps_both(tenant, built, preload, kept):
    script = f'export LD_PRELOAD="{preload}"; printenv LD_PRELOAD; exec "$0"'
    libraries, outcome = tenant("sh", "-c", script, built("greedy.c", *LINKED)).split("\n")
    assert (libraries.split(":")[1:], outcome) == (kept, "held")


@pytest.mark.parametrize("start", ["os.execv(program, [program])", "os.system(program)"])
def test_a_child_that_starts_after_the_state_was_cleaned(machine, tenant, built, capfd, start):
    script = f"import os, shutil, sys; program = sys.argv[1]; shutil.rmtree(sys.argv[2]); {start}"
    assert tenant(sys.executable, "-c", script, built("greedy.c"), machine.state.path) == "held"
    assert "ld.so" not in capfd.readouterr().err


def test_children_read_the_variables_that_they_were_given(tenant):
    show = "printenv CUDA_VISIBLE_DEVICES || echo unset"
    assert tenant("sh", "-c", f"{show}; sh -c '{show}'; env -i sh -c '{show}'") == "0\n0\nunset"
    assert tenant("sh", "-c", f"CUDA_VISIBLE_DEVICES= sh -c 'echo \"[$({show})]\"'") == "[]"
    names = [line.partition("=")[0] for line in tenant("env", "-i", "A=1", "env", "env").split()]
    assert names == ["A", "LD_PRELOAD", "ALIQUOT_TENANT"]


def test_a_limiter_that_was_preloaded_by_hand_can_be_left_behind(machine):
    assert machine.node.run(["env", "-i", "env"], env={"LD_PRELOAD": str(LIMITER)}).stdout == ""


def test_a_static_launchers_child_is_held_or_sees_no_gpu(tenant, built):
    launcher, greedy = built("launcher.c", "-static"), built("greedy.c")
    assert tenant(launcher, "inherit", greedy) == "held"
    assert tenant(launcher, "unload", greedy) == "no GPU"
    assert tenant("env", "CUDA_VISIBLE_DEVICES=0", launcher, "unload", greedy) == "no GPU"
    assert tenant("env", "-u", "CUDA_VISIBLE_DEVICES", launcher, "unload", greedy) == "no GPU"


def test_a_run_from_an_emptied_environment_gets_a_share_of_its_own(machine, tenant, built):
    greedy = built("greedy.c")
    kept = [f"{name}={value}" for name, value in machine.node.environment().items()]
    run = ("env", "-i", *kept, *ALIQUOT, "run", "--memory")
    assert (tenant(*run, "8Gi", greedy), tenant(*run, "1Gi", greedy)) == ("free", "held")


@pytest.mark.parametrize(
    "flags",
    [("-fsanitize=address",), ("-fsanitize=address", "-DOWN_OPTIONS"), ("-fsanitize=thread",)],
    ids=" ".join,
)
def test_a_sanitized_program(tenant, built, flags):
    # The thread sanitizer of older compilers cannot cope with a randomised address space.
    assert tenant("setarch", "-R", built("greedy.c", *flags), ASAN_OPTIONS="detect_leaks=0") == "held"


@pytest.mark.parametrize(
    "tool",
    [
        "gdb -q -batch -ex run --args",
        "valgrind -q --tool=none",
        "strace -f -o /dev/null",
        "ltrace -o /dev/null",
        "perf stat -e task-clock -o /dev/null",
    ],
)
def test_a_program_under_a_tool(machine, tenant, built, tool):
    command = [*tool.split(), built("greedy.c")]
    if not shutil.which(command[0]) or "free" not in machine.node.run(command).stdout.split():
        pytest.skip(f"{command[0]} does not run here")
    assert "held" in tenant(*command).split()


@pytest.mark.parametrize("noexec", [False, True])
def test_a_tenant_outlasts_the_package_that_started_it(request, built, tmp_path, monkeypatch, noexec):
    monkeypatch.setattr(environment, "LIMITER", packaged := Path(shutil.copy(LIMITER, tmp_path)))
    monkeypatch.setattr(environment, "_can_load_from", lambda folder: not (noexec and "run-" in folder.name))
    tenant = request.getfixturevalue("tenant")
    assert tenant("sh", "-c", 'rm "$0"; "$1"', packaged, built("greedy.c")) == "held"
    assert not packaged.exists()


@pytest.mark.parametrize("how", ["deep", "namespace"])
def test_a_plugin_under_glibc_2_17(machine, tenant, tmp_path, how):
    if not (folder := os.environ.get("ALIQUOT_TEST_OLD_GLIBC")):
        pytest.skip("ALIQUOT_TEST_OLD_GLIBC names no folder with the libraries of glibc 2.17")
    plugin = compile_program("greedy.c", tmp_path / "plugin.so", *PLUGIN)
    loader = [Path(folder, "ld-2.17.so"), "--library-path", f"{folder}:{machine.node.library_folder}"]
    assert tenant(*loader, compile_program("loader.c", tmp_path / "loader"), how, plugin) == "held"
