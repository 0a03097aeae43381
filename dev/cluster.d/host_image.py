"""Lays out our image's file system from the Python that runs this, for a host that cannot build images.

It has what deploy/Containerfile's has: Python, our package and its dependencies in /opt/aliquot, a shell
and the C library. It has nothing of the driver, which must arrive by CDI.
"""

import argparse
import compileall
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# The driver's libraries and CUDA programs need these, whether or not Python does.
SYSTEM_LIBRARIES = r"lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|z)\.so\.\d+"
PYTHON = Path(sys.executable).resolve()
LDCONFIG = next(path for path in map(Path, ("/sbin/ldconfig.real", "/sbin/ldconfig")) if path.exists())


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        skipped = shutil.ignore_patterns(
            "site-packages", "dist-packages", "config-3*", "test", "tests", "_native"
        )
        shutil.copytree(source, target, ignore=skipped, ignore_dangling_symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)


def output(*command):
    # Without the caller's LD_LIBRARY_PATH, since the image will have none.
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"}).stdout


def libraries(programs):
    listed = re.findall(rf"\s(?:{SYSTEM_LIBRARIES}) \(libc6,.*=> (/\S+)", output(LDCONFIG, "-p"))
    system = [path for _, path in listed]
    needed = re.findall(r"\s(/\S+) \(0x", output("ldd", *programs, *system))
    return {Path(path) for path in (*system, *needed)}


def assemble(root, tools, package):
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    for name in ("etc", "tmp", "run"):
        (root / name).mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    shutil.copytree(tools / "busybox/bin", root / "usr/bin", symlinks=True, dirs_exist_ok=True)
    copy(LDCONFIG, root / "usr/sbin/ldconfig")

    standard = Path(sysconfig.get_path("stdlib"))
    for path in (PYTHON, standard, *libraries([PYTHON, *standard.glob("lib-dynload/*.so")])):
        copy(path, root / path.relative_to("/"))
    subprocess.run([LDCONFIG, "-r", root], check=True, stderr=subprocess.DEVNULL)

    home = root / "opt/aliquot"
    site = home / f"lib/python{sysconfig.get_python_version()}/site-packages"
    copy(tools / "site", site)
    copy(package, site / "aliquot")
    shutil.copytree(tools / "release/_native", site / "aliquot/_native")
    numpy = importlib.util.find_spec("numpy") or sys.exit(
        f"{sys.executable} has no NumPy, which is not packed"
    )
    for folder in Path(numpy.origin).parent.parent.glob("numpy*"):
        if folder.name in ("numpy", "numpy.libs"):
            copy(folder.resolve(), site / folder.name)
    compileall.compile_dir(site, quiet=2, workers=0)
    compileall.compile_dir(root / standard.relative_to("/"), quiet=2, workers=0)

    (home / "pyvenv.cfg").write_text(f"home = {PYTHON.parent}\n")
    (home / "bin").mkdir()
    for link in (home / "bin/python3", root / "usr/bin/python3"):
        if not link.exists():
            link.symlink_to(PYTHON)
    (home / "bin/aliquot").write_text(
        "#!/opt/aliquot/bin/python3\nfrom aliquot.cli.main import main\nmain()\n"
    )
    (home / "bin/aliquot").chmod(0o755)
    # Pods that are not root must be able to read it all, whatever the host's modes were.
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--package", type=Path, required=True)
    assemble(**vars(parser.parse_args()))
