import os
import sys

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.machine import scratch, urls
from hyperlaunch.machine.outages import PATIENCE_VARIABLE, Unreachable
from hyperlaunch.machine.urls import Url


@pytest.mark.parametrize(
    "text",
    ["s3://id:hush@b/x", "s3://id:hu/sh+hush@b/x", "https://hush@host/x", "az://b/x?sig=hush", "s3:/hush@b"],
)
def test_credentials_are_refused_and_not_shown(text):
    with pytest.raises(InputError, match=r"^run\.dir=") as refusal:
        Url.parse(text, "run.dir=")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("text", ["s3://", "s3:/b/x", "simplecache::s3://b/x", "s3://b/../x", "s3://b//x"])
def test_a_malformed_url_is_refused(text):
    with pytest.raises(InputError, match=r"is not a URL|in full"):
        Url.parse(text)


@pytest.mark.parametrize(
    ("text", "fix"), [("s3:///runs/a", "s3://BUCKET/KEY"), ("file://a/b", "file:///PATH")]
)
def test_the_first_part_of_a_path_is_not_taken_for_a_bucket(text, fix):
    with pytest.raises(InputError, match=fix):
        Url.parse(text)


@pytest.mark.parametrize("text", ["s3://b/x-??.bin", "abfs://c@a.example/x", "s3://b/12:30/a@b", "file:///x"])
def test_ordinary_urls_are_taken(text):
    assert str(Url.parse(f"{text}/")) == text


def test_a_missing_package_and_an_unknown_scheme_are_named(monkeypatch):
    with pytest.raises(InputError, match="scheme that fsspec does not know"):
        Url("s4://b/x").check()
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(InputError, match=r"pip install 'hyperlaunch\[s3\]'"):
        Url("s3://b/x").check()


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["s3", "file"])
def test_objects_are_written_listed_read_and_removed(bucket, tmp_path, scheme):
    top = Url.parse(f"{bucket.url}/a" if scheme == "s3" else f"file://{tmp_path}/a")
    top.check()
    assert top.files() == {}
    (top / "x/1.bin").write(b"0123456789")
    (top.parent / "ab").write(b"beside")
    assert (top / "once").create(b"first") and not (top / "once").create(b"second")
    (top / "x/1.bin").download(tmp_path / "file")
    (top / "x/2.bin").upload(tmp_path / "file")
    (top / "x/2.bin").copy(top / "y/3")
    assert {name: x.size for name, x in top.files().items()} == {
        "once": 5,
        "x/1.bin": 10,
        "x/2.bin": 10,
        "y/3": 10,
    }
    assert list((top / "*/*.bin").glob()) == [top / "x/1.bin", top / "x/2.bin"]
    assert (top / "y/3").read(2, 5) == b"234"
    top.remove(["y/3", "never"])
    for use in (Url.read, Url.stat):
        with pytest.raises(FileNotFoundError):
            use(top / "y/3")


def test_a_bucket_may_show_as_missing_only_at_the_first_write(bucket):
    bucket.before = lambda method, key: 404 if method == "PUT" else None
    with pytest.raises(InputError, match="is in a bucket that does not exist"):
        Url(f"{bucket.url}/x").create(b"x")


@pytest.mark.long
def test_a_missing_bucket_and_wrong_keys_are_named(bucket, monkeypatch):
    with pytest.raises(InputError, match=r"run\.dir=s3://absent/x is in a bucket that does not exist"):
        Url("s3://absent/x").check("run.dir=")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ANOTHER")
    with pytest.raises(InputError, match="this machine's credentials"):
        Url(f"{bucket.url}/x").check()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr(urls, "_filesystems", {})
    with pytest.raises(InputError, match="Unable to locate credentials"):
        Url(f"{bucket.url}/x").check()


@pytest.mark.slow
def test_an_outage_is_waited_out_and_reported(bucket, monkeypatch, caplog):
    url, failures = Url(bucket.put("x", b"kept")), [503, 500, 502]
    bucket.before = lambda method, key: failures.pop() if failures else None
    assert url.read() == b"kept"
    assert f"Cannot reach {url}" in caplog.text
    bucket.is_down = True
    monkeypatch.setenv(PATIENCE_VARIABLE, "0")
    for use in (url.read, url.stat, url.parent.files, (url.parent / "*").glob):
        with pytest.raises(Unreachable):
            use()


@pytest.mark.slow
def test_an_upload_whose_parts_the_server_has_lost_begins_again(bucket, tmp_path, monkeypatch, caplog):
    def lose_parts(method, key):
        if [x.method for x in bucket.requests] == ["POST", "PUT"]:
            bucket.forget_uploads()

    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda size, chunksize: 5 * 2**20)
    (tmp_path / "file").write_bytes(content := os.urandom(11 * 2**20))
    bucket.before = lose_parts
    assert Url(f"{bucket.url}/x").upload(tmp_path / "file", if_absent=True)
    assert bucket.get("x") == content and "has lost the upload" in caplog.text


@pytest.mark.slow
def test_a_slow_bucket_gets_more_time_at_each_attempt(bucket, monkeypatch, caplog):
    monkeypatch.setattr(urls, "_TIMEOUT_S", 0.2)
    bucket.delay_s = 0.5
    assert Url(bucket.put("x", b"kept")).read(0, 4) == b"kept"
    assert "no answer in time" in caplog.text


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_connections_of_its_own(bucket):
    url = Url(bucket.put("x", b"kept"))
    assert url.read() == b"kept"
    if (child := os.fork()) == 0:
        try:
            (url.parent / "y").write(url.read())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert (url.parent / "y").read() == b"kept"


def test_a_node_clears_only_its_own_scratch_folders_in_a_shared_tmpdir(tmp_path, monkeypatch):
    def start_on(host):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        monkeypatch.setattr(scratch, "_folders", {})
        return scratch.new_scratch_folder()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("fcntl.flock", lambda descriptor, how: None)  # as a dead process, or another node
    first, other = start_on("a"), start_on("b")
    assert first.exists()
    start_on("a")
    assert other.exists() and not first.exists()
