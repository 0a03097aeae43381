import pytest

from aliquot.agent.backstop import _cannot_preload


@pytest.mark.parametrize(
    ("mapped", "image_has_glibc", "expected"),
    [
        ("/lib/ld-musl-x86_64.so.1", False, True),
        ("/lib/ld-musl-x86_64.so.1", True, True),
        ("/bin/static", False, True),
        ("/bin/static", True, False),
        ("/usr/local/aliquot/libaliquot.so", True, False),
    ],
)
def test_a_process_that_cannot_load_the_limiter_is_told_by_its_maps(
    tmp_path, mapped, image_has_glibc, expected
):
    (tmp_path / "maps").write_text(f"7f00-7f01 r-xp 00000000 00:2a 12 {mapped}\n")
    for folder in ("proc", "lib64"):
        (tmp_path / "root" / folder).mkdir(parents=True)
    if image_has_glibc:
        (tmp_path / "root/lib64/ld-linux-x86-64.so.2").touch()
    assert _cannot_preload(tmp_path) is expected
