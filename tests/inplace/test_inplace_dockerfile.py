"""docker/Dockerfile, built by a real engine."""

import io
import shutil
import tarfile

import pytest

from support.components import REPOSITORY
from support.runnable import IMAGE_SITE
from trtllm_overlay.changes import Selection, compute_changes
from trtllm_overlay.package import MemoryFiles
from trtllm_overlay.patches import load_patch, render_diff
from trtllm_overlay.standin.package import install, installed_files, wheel_bytes, wheel_name

TAG = "1.3.0rc25"
STOCK, AS_NOBODY = "dockerfile/stock", "dockerfile/as-nobody"
SITE = IMAGE_SITE.lstrip("/")
WHEEL = f"app/tensorrt_llm/{wheel_name(TAG)}"


@pytest.fixture(scope="module")
def engine(docker_engine, python_layer, tmp_path_factory):
    """The engine, holding a stand-in base as root and as another user."""
    folder = tmp_path_factory.mktemp("base")
    install(TAG, folder / "root" / SITE)
    (folder / "root" / WHEEL).parent.mkdir(parents=True)
    (folder / "root" / WHEEL).write_bytes(wheel_bytes(TAG))
    (folder / "Dockerfile").write_text(
        "FROM dockerfile/python AS stock\nCOPY root /\nWORKDIR /app\nENV PATH=/usr/local/bin:/bin\n"
        'ENTRYPOINT ["/usr/bin/env"]\nFROM stock AS as-nobody\nUSER nobody\n'
    )
    docker_engine.cli("import", python_layer, "dockerfile/python")
    for name in (STOCK, AS_NOBODY):
        docker_engine.cli("build", "--network=none", "--target", name.partition("/")[2], "--tag", name, folder)
    return docker_engine


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in ("docker", "overlay", "src"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".dockerignore", "VERSION"):
        shutil.copy(REPOSITORY / name, folder)
    return folder


def docker_build(engine, checkout, check=True, **arguments):
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    command = ["build", "--network=none", "--progress=plain", "--file=docker/Dockerfile", "--tag=dockerfile/patched"]
    done = engine.cli(*command, *options, ".", cwd=checkout, check=check)
    return engine.client.images.get("dockerfile/patched") if check else done


def filesystem(engine, image):
    container = engine.client.containers.create(image)
    try:
        exported = io.BytesIO(b"".join(container.export()))
    finally:
        container.remove()
    with tarfile.open(fileobj=exported) as archive:
        return {
            entry.name: (archive.extractfile(entry).read() if entry.isfile() else None, entry.mode, entry.uid)
            for entry in archive
        }


def in_site(entries):
    return {name.removeprefix(f"{SITE}/"): entry for name, entry in entries.items() if name.startswith(f"{SITE}/")}


def assert_only_adds_a_layer(image, base):
    assert image.attrs["RootFS"]["Layers"][:-1] == base.attrs["RootFS"]["Layers"]
    assert image.attrs["Config"] == base.attrs["Config"]


def test_one_layer_that_changes_only_the_package_and_the_wheel(engine, checkout):
    image = docker_build(engine, checkout, BASE=STOCK)
    assert_only_adds_a_layer(image, engine.client.images.get(STOCK))
    before, after = filesystem(engine, STOCK), filesystem(engine, image)
    changed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    assert {
        name for name in changed if not name.startswith((f"{SITE}/tensorrt_llm", f"{SITE}/trtllm_overlay_smoke"))
    } == {WHEEL}
    listed = engine.cli("run", "--rm", "--network=none", image.id, "pip", "list", "--format=freeze").stdout
    assert listed.count("tensorrt_llm==") == listed.count(f"tensorrt_llm=={TAG}+overlay.") == 1


def test_skip_patches_and_a_kept_wheel(engine, checkout):
    (patch := checkout / "patches/my change.diff").parent.mkdir()
    patch.write_bytes(render_diff({}, {"tensorrt_llm/mine.py": b"MINE = 1\n"}))
    arguments = {"SKIP": "mtp-pipeline acceptance-alarm", "PATCHES": "'patches/my change.diff'", "IMAGE_WHEEL": "keep"}
    entries = filesystem(engine, docker_build(engine, checkout, BASE=STOCK, **arguments))
    stock = installed_files(TAG)
    changes = compute_changes(MemoryFiles(stock), Selection(arguments["SKIP"].split(), [load_patch(patch)]))
    expected = {path: content for path, content in {**stock, **changes.written}.items() if path not in changes.removed}
    assert {path: entry[0] for path, entry in in_site(entries).items() if entry[0] is not None} == expected
    assert WHEEL in entries


def test_base_that_ends_with_another_user(engine, checkout):
    failed = docker_build(engine, checkout, check=False, BASE=AS_NOBODY)
    assert failed.returncode
    assert "--build-arg BASE_USER=NAME" in failed.stderr
    assert "Traceback" not in failed.stderr

    image = docker_build(engine, checkout, BASE=AS_NOBODY, BASE_USER="nobody")
    assert_only_adds_a_layer(image, engine.client.images.get(AS_NOBODY))
    record = f"{IMAGE_SITE}/tensorrt_llm/_overlay/record.json"
    assert '"applied"' in engine.cli("run", "--rm", "--network=none", image.id, "cat", record).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "should not be blank"),
        ({"BASE": "dockerfile/python"}, "has no tensorrt_llm package"),
        ({"BASE": STOCK, "SKIP": "$(typo)"}, "no fix named '$(typo)'"),
    ],
)
def test_mistakes_stop_the_build(engine, checkout, arguments, message):
    failed = docker_build(engine, checkout, check=False, **arguments)
    assert failed.returncode
    assert message in failed.stderr
