import os

import pytest

from pipeline import processor


@pytest.mark.parametrize(
    ("family", "flags", "given", "is_limited"),
    [
        (25, "avx2 avx512f", {}, True),
        (25, "avx2 avx512f", {processor.DISABLE: "X86_V4"}, False),
        (25, "avx2", {}, False),
        (26, "avx2 avx512f", {}, False),
    ],
)
def test_only_zen_4_is_held_to_avx2(family, flags, given, is_limited, tmp_path, monkeypatch):
    text = (
        f"vendor_id\t: AuthenticAMD\ncpu family\t: {family}\nflags\t\t: {flags}\n\nprocessor: 1\n"
    )
    (file := tmp_path / "cpuinfo").write_text(text)
    monkeypatch.setattr(processor, "CPU_INFO", file)
    monkeypatch.setattr(os, "environ", dict(given))
    processor.avoid_slow_sorting()
    assert (processor.ENABLE in os.environ) == is_limited
