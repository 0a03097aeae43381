"""Small real packages that stand in for NVIDIA's, and a repository that serves them."""

import base64
import contextlib
import email.utils
import functools
import hashlib
import http.server
import ssl
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.node_config import lay_out


@dataclass(frozen=True)
class StandIn:
    name: str
    version: str
    tree: Path | None = None
    """Its files. By default there is one, which holds the version."""
    needs: str = ""
    """`name` or `name = version`."""
    replaces: str = ""
    after_install: str = ""
    """In the shell's language for apt, and in Lua for dnf."""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}: {result.stdout}{result.stderr}"
    return result.stdout


def _stage(package, scratch):
    stage = scratch / f"{package.name}-{package.version}"
    stage.mkdir(parents=True)
    if package.tree:
        run("cp", "-a", f"{package.tree}/.", stage)
    lay_out(stage, {f"/usr/share/stand-ins/{package.name}": package.version})
    return stage


def _sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def apt_repository(folder, packages, signer=None):
    index = ""
    folder.mkdir(parents=True)
    for package in packages:
        stage = _stage(package, folder.with_name(f"{folder.name}-build"))
        name, _, version = package.needs.partition(" = ")
        fields = {
            "Package": package.name,
            "Version": f"{package.version}-1",
            "Architecture": "all",
            "Maintainer": "Aliquot's tests",
            "Depends": f"{name} (= {version}-1)" if version else name,
            **dict.fromkeys(("Conflicts", "Replaces"), package.replaces),
            "Description": "A stand-in",
        }
        lay_out(stage, {"DEBIAN/control": "".join(f"{k}: {v}\n" for k, v in fields.items() if v)})
        if package.after_install:
            lay_out(stage, {"DEBIAN/postinst": f"#!/bin/sh\n{package.after_install}\n"})
            (stage / "DEBIAN/postinst").chmod(0o755)
        run("dpkg-deb", "--build", "-Znone", "--root-owner-group", stage, folder)
        file = folder / f"{package.name}_{package.version}-1_all.deb"
        index += (stage / "DEBIAN/control").read_text()
        index += f"Filename: {file.name}\nSize: {file.stat().st_size}\nSHA256: {_sha256(file)}\n\n"
    (folder / "Packages").write_text(index)
    checksum = f"{_sha256(folder / 'Packages')} {len(index)} Packages"
    (folder / "Release").write_text(f"Date: {email.utils.formatdate(usegmt=True)}\nSHA256:\n {checksum}\n")
    if signer:
        signer.gpg("--clearsign", "--output", folder / "InRelease", folder / "Release")


def dnf_repository(folder, packages, signer=None):
    scratch = folder.with_name(f"{folder.name}-build")
    specs = []
    for package in packages:
        stage = _stage(package, scratch)
        files = [f"/{path.relative_to(stage)}" for path in stage.rglob("*") if not path.is_dir()]
        lines = [f"Name: {package.name}", f"Version: {package.version}", "Release: 1.el9", "License: none"]
        lines += [
            "Summary: A stand-in",
            "AutoReqProv: no",
            *[f"Requires: {package.needs}"] * bool(package.needs),
            *[f"Obsoletes: {package.replaces}"] * bool(package.replaces),
        ]
        lines += ["%description", "%install", f"cp -a {stage}/. %{{buildroot}}", "%files", *files]
        lines += ["%post -p <lua>", package.after_install] * bool(package.after_install)
        specs.append(stage.with_name(f"{stage.name}.spec"))
        specs[-1].write_text("\n".join(lines) + "\n")
    macros = {"_topdir": scratch, "_rpmdir": folder, "__os_install_post": "%{nil}", "_build_id_links": "none"}
    defines = [f"--define={name} {value}" for name, value in macros.items()]
    run("rpmbuild", "-bb", "--nodeps", *defines, *specs, env={"PATH": "/usr/bin:/bin", "HOME": str(scratch)})
    if signer:
        macros = {"_gpg_name": "tests", "_gpg_path": signer.home, "__gpg": "/usr/bin/gpg"}
        run("rpmsign", "--addsign", *(f"--define={k} {v}" for k, v in macros.items()), *folder.rglob("*.rpm"))
    run("createrepo_c", "--no-database", folder)


class Signer:
    def __init__(self, home):
        self.home = home
        home.mkdir(mode=0o700)
        self.gpg("--passphrase", "", "--quick-generate-key", "tests", "rsa2048", "sign", "never")
        self.public_key = self.gpg("--armor", "--export")

    def gpg(self, *arguments):
        return run("gpg", "--batch", "--homedir", self.home, *arguments)

    def close(self):
        run("gpgconf", "--homedir", self.home, "--kill", "gpg-agent")


def certificate(folder):
    """A self-signed one for 127.0.0.1, and its key."""
    files = folder / "server.pem", folder / "server.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=tests".split()  # noqa: SIM905
    run("openssl", *options, "-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1])
    return files


@contextlib.contextmanager
def serving(folder, login=None, tls=None, address="127.0.0.1"):
    """Serves a folder, and gives the port."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if (
                login
                and self.headers["Authorization"] != f"Basic {base64.b64encode(login.encode()).decode()}"
            ):
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="tests"')
                self.send_header("Content-Length", "0")
                self.end_headers()
            else:
                super().do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        (address, 0), functools.partial(Handler, directory=folder)
    ) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
