"""Writes an OCI image archive to standard output: folders as layers, alone or on a base image."""

import argparse
import hashlib
import io
import json
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

MEDIA = "application/vnd.oci.image."


def blob_path(descriptor):
    return "blobs/" + descriptor["digest"].replace(":", "/")


def base_blob(layout, descriptor):
    return layout / descriptor["digest"].removeprefix("sha256:")


def add(archive, name, file):
    entry = tarfile.TarInfo(name)
    entry.size = file.seek(0, io.SEEK_END)
    file.seek(0)
    archive.addfile(entry, file)


def add_blob(archive, media, file):
    file.seek(0)
    digest = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
    descriptor = {"mediaType": MEDIA + media, "digest": digest, "size": file.seek(0, io.SEEK_END)}
    add(archive, blob_path(descriptor), file)
    return descriptor


def as_json(value):
    return io.BytesIO(json.dumps(value).encode())


def read_base(layout):
    if layout is None:
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        settings = {"Env": ["PATH=/opt/aliquot/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"]}
        rootfs = {"type": "layers", "diff_ids": []}
        return [], {"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}
    manifest = json.loads((layout / "manifest.json").read_text())
    config = json.loads(base_blob(layout, manifest["config"]).read_text())
    config.pop("history", None)
    return manifest["layers"], config


def write_image(archive, options):
    layers, config = read_base(options.base)
    if not options.base_is_loaded:
        for layer in layers:
            archive.add(base_blob(options.base, layer), blob_path(layer))
    for folder in options.layer:
        with tempfile.TemporaryFile() as file:
            subprocess.run(["tar", "-C", folder, "--numeric-owner", "-c", "."], stdout=file, check=True)
            layers.append(add_blob(archive, "layer.v1.tar", file))
        config["rootfs"]["diff_ids"].append(layers[-1]["digest"])
    if options.command:
        config["config"]["Cmd"] = options.command
    manifest = {
        "schemaVersion": 2,
        "mediaType": MEDIA + "manifest.v1+json",
        "config": add_blob(archive, "config.v1+json", as_json(config)),
        "layers": layers,
    }
    image = add_blob(archive, "manifest.v1+json", as_json(manifest))
    image["annotations"] = {"io.containerd.image.name": options.name}
    add(archive, "index.json", as_json({"schemaVersion": 2, "manifests": [image]}))
    add(archive, "oci-layout", as_json({"imageLayoutVersion": "1.0.0"}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--base", type=Path, help="an image as `buildah push dir:` writes it")
    parser.add_argument("--base-is-loaded", action="store_true", help="leave the base's layers out")
    parser.add_argument("--layer", type=Path, action="append", default=[])
    parser.add_argument("--command", nargs=argparse.REMAINDER)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as output:
        write_image(output, parser.parse_args())
