"""A real S3 server on this machine."""

import logging
import secrets
import threading
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from outrider.platform.data.uris import file_system

# With these the AWS SDK asks no metadata address for credentials or a region.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass
class Bucket:
    name: str
    host: str = ""
    uploads: list[int] = field(default_factory=list)  # the size of each
    refusing: bool = False
    before_get: Callable[[], None] = lambda: None

    def address(self, key, login=""):
        return f"s3://{login}{self.name}/{key}?endpoint_override={self.host}&scheme=http&region=us-east-1"

    def write(self, key, data):
        system, path = file_system(self.address(key))
        with system.open_output_stream(path, compression=None) as file:
            file.write(data)

    def read(self, key):
        system, path = file_system(self.address(key))
        with system.open_input_stream(path, compression=None) as file:
            return file.read()


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    moto, buckets = create_backend_app("s3"), {}

    def watched(environ, respond):
        bucket = buckets[environ["PATH_INFO"].split("/")[1]]
        if bucket.refusing:
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code></Error>"]
        if environ["REQUEST_METHOD"] == "GET":
            bucket.before_get()
        if environ["REQUEST_METHOD"] == "PUT":
            bucket.uploads.append(int(environ.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or environ["CONTENT_LENGTH"]))
        return moto(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, watched, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield f"127.0.0.1:{server.port}", buckets
    server.shutdown()


@pytest.fixture
def s3(s3_server):
    """An empty bucket."""
    host, buckets = s3_server
    bucket = Bucket(f"bucket-{secrets.token_hex(4)}", host)
    buckets[bucket.name] = bucket
    request = urllib.request.Request(f"http://{host}/{bucket.name}", b"", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    return bucket
