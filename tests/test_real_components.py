"""The fixtures that other tests stand on do what those tests assume."""

import ssl
import tarfile
from pathlib import PurePosixPath

import httpx
import pytest

from support.runnable import IMAGE_SITE, TEST_PACKAGES_VOLUME


def test_open_registry_starts_empty_and_logs_requests(registry):
    with httpx.Client(base_url=registry.url, trust_env=False) as client:
        assert client.get("/v2/_catalog").json() == {"repositories": []}
        client.get("/v2/")  # On the same connection, so the first request has been logged by now.
    assert ("GET", "/v2/_catalog", 200) in registry.requests()


def test_secure_registry_wants_its_authority_and_password(secure_registry):
    url = f"{secure_registry.url}/v2/"
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        httpx.get(url, trust_env=False)
    with httpx.Client(verify=ssl.create_default_context(cafile=secure_registry.ca_file), trust_env=False) as client:
        assert client.get(url, auth=(secure_registry.user, "wrong")).status_code == 401
        assert client.get(url, auth=(secure_registry.user, secure_registry.password)).status_code == 200


def test_python_layer_lists_each_folder_before_its_files(python_layer):
    seen = {"."}
    with tarfile.open(python_layer) as archive:
        for name in archive.getnames():
            assert str(PurePosixPath(name).parent) in seen
            assert name not in seen
            seen.add(name)


def test_engine_builds_on_the_python_layer_and_runs_torch(docker_engine, python_layer, tmp_path):
    docker_engine.cli("import", python_layer, "fixtures/python")
    (tmp_path / "marker.py").write_text("ANSWER = 6")
    (tmp_path / "Dockerfile").write_text(
        "FROM fixtures/python\n"
        f"RUN --mount=target=/context mkdir -p {IMAGE_SITE} && cp /context/marker.py {IMAGE_SITE} && pip --version\n"
    )
    docker_engine.cli("build", "--network=none", "--tag=fixtures/built", tmp_path)
    script = "import marker, numpy, ssl, torch; print(int(torch.ones(7).sum()) * marker.ANSWER)"
    output = docker_engine.client.containers.run(
        "fixtures/built",
        ["/usr/bin/env", "python3", "-c", script],
        volumes=TEST_PACKAGES_VOLUME,
        network_mode="none",
        user="nobody",
        remove=True,
    )
    assert output == b"42\n"
