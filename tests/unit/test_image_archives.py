"""What `docker save` and other tools write, beyond the plainest OCI layout."""

import json

import pytest
from support.images import Blobs, entry, layout, tar

from sandroom import ImageError, InvalidRequestError
from sandroom.images.oci import this_architecture
from sandroom.sdk.image.archives import read_image

LAYER = tar(entry("a", "1"))


def read(folder, tag=None):
    return read_image(folder, tag, this_architecture())


def named(image, name):
    return image | {"annotations": {"io.containerd.image.name": f"docker.io/library/{name}"}}


def test_signatures_and_further_tags_are_not_other_images(tmp_path):
    blobs = Blobs()
    image = blobs.image(LAYER, Cmd=["wanted"])
    subject = {"io.containerd.manifest.subject": image["digest"]}
    signature = blobs.add("manifest.v1+json", {}, annotations=subject)
    entries = [signature, named(image, "app:1"), named(image, "app:2")]
    folder = blobs.save(tmp_path / "one", *entries)
    assert (read(folder).name, read(folder, "app:2").name) == ("app:1", "app:2")
    assert read(folder).request.config.cmd == ("wanted",)
    other = named(blobs.image(LAYER), "other:1")
    with pytest.raises(InvalidRequestError, match="several images"):
        read(blobs.save(tmp_path / "two", *entries, other))


def test_an_image_that_docker_25_left_out_of_the_index(tmp_path):
    blobs = Blobs()
    manifest = json.loads(blobs[blobs.image(LAYER, Cmd=["wanted"])["digest"]])
    config, layer = (
        f"blobs/{each['digest'].replace(':', '/')}"
        for each in (manifest["config"], *manifest["layers"])
    )
    blobs.save(tmp_path)
    (tmp_path / "index.json").write_text('{"schemaVersion": 2, "manifests": null}')
    saved = [{"Config": config, "RepoTags": None, "Layers": [layer]}]
    (tmp_path / "manifest.json").write_text(json.dumps(saved))
    assert read(tmp_path).request.config.cmd == ("wanted",)


def test_the_configuration_is_read_in_any_case(tmp_path):
    fields = {"cmd": ["a"], "Cmd": None, "workingDir": "/b", "healthCheck": {"test": ["NONE"]}}
    config = read(layout(tmp_path / "nix", LAYER, **fields)).request.config
    assert (config.cmd, config.workdir, config.healthcheck.test) == (("a",), "/b", ("NONE",))
    with pytest.raises(ImageError, match="damaged"):
        read(layout(tmp_path / "bad", LAYER, env=["A=\0"]))
