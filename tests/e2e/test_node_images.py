"""The driver inside images of both families, also for programs that ask `ldconfig -p`."""

import os
import platform
import shutil
import subprocess

from tests.e2e.workloads import container

LOCKED_DOWN = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
RED_HAT_IMAGE = "localhost/centos-glibc:test"


def listed(output):
    return {line.split()[0]: line.split()[-1] for line in output.splitlines() if "=>" in line}


def test_a_debian_image_lists_the_driver_beside_its_own_libraries(pods):
    script = "/sbin/ldconfig -p; nvidia-smi -L; echo visible=$NVIDIA_VISIBLE_DEVICES"
    variables = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    main = container("main", ("sh", "-c", script), securityContext=LOCKED_DOWN, env=variables)
    pods.create("debian", node="node-1", containers=[main])
    output = pods.output("debian")
    folder = f"/usr/lib/{platform.machine()}-linux-gnu"
    assert listed(output)["libcuda.so.1"] == f"{folder}/libcuda.so.1"
    assert listed(output)["libcuda.so"] == f"{folder}/libcuda.so"
    assert "libstdc++.so.6" in listed(output)
    assert output.count("Tesla T4") == 1 and "visible=void" in output


def test_an_image_with_red_hats_glibc_finds_the_driver(cluster, pods, tmp_path):
    """conda-forge's sysroot is CentOS 7's own loader and ldconfig, which look in lib64 alone."""
    package = f"sysroot_linux-{'64' if platform.machine() == 'x86_64' else 'aarch64'}=2.17"
    fetch = [
        "micromamba",
        "create",
        "-qy",
        "--no-deps",
        "-p",
        tmp_path / "conda",
        "-c",
        "conda-forge",
        package,
    ]
    subprocess.run(fetch, check=True, env={**os.environ, "MAMBA_ROOT_PREFIX": str(tmp_path / "mamba")})
    (sysroot,) = (tmp_path / "conda").glob("*-conda-linux-gnu/sysroot")
    image = tmp_path / "image"
    shutil.copytree(sysroot / "lib64", image / "usr/lib64", symlinks=True)
    shutil.copytree(sysroot / "sbin", image / "sbin", symlinks=True)
    for name in ("lib", "lib64"):
        (image / name).symlink_to("usr/lib64")
    (image / "etc").mkdir()
    (image / "etc/ld.so.conf").touch()
    subprocess.run([image / "sbin/ldconfig", "-r", image], check=True)
    cluster.dev("image", RED_HAT_IMAGE, image)

    def step(name, *command):
        return container(name, command, image=RED_HAT_IMAGE, securityContext=LOCKED_DOWN)

    first, main = step("cache", "/sbin/ldconfig", "-p"), step("main", "nvidia-smi", "-L")
    pods.create("red-hat", node="node-1", initContainers=[first], containers=[main])
    assert "Tesla T4" in pods.output("red-hat")
    assert {"libcuda.so.1", "libc.so.6"} <= listed(pods.logs("red-hat", "cache")).keys()
