import pytest

from photograft.io.fingerprints import compute_fingerprints


def test_fingerprint_depends_on_content_and_not_on_directory(tmp_path):
    def hash_content(directory, content):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "a.jpg").write_bytes(content)
        return compute_fingerprints("photos", tmp_path / directory, [tmp_path / directory / "a.jpg"])

    content = bytes(300_000)
    first = hash_content("first", content)
    assert list(first) == ["photos/a.jpg"]
    assert first == hash_content("moved", content)
    assert first not in (
        hash_content("start", b"x" + content[1:]),
        hash_content("end", content[1:] + b"x"),
        hash_content("size", content[1:]),
    )


@pytest.mark.parametrize("name", ["instances.json", "mask.tiff", "photo.bmp"])
def test_fingerprint_detects_edit_in_middle_of_large_file(name, tmp_path):
    digests = []
    for digit in "12":
        (tmp_path / name).write_text(f"{digit:^300000}")
        digests.append(compute_fingerprints("data", tmp_path, [tmp_path / name]))
    assert digests[0] != digests[1]
