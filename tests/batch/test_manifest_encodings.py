import pytest

from mmcore.batch.manifest import Manifest
from mmcore.log import logger

UNICODE = [f"utf-{form}" for form in ("8", "8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be")]
WESTERN = ["caf\u00e9.png", "\u00a1ni\u00f1o!.png", "\u00bd \u00b0 \u2122.png"]
OTHERS = ["\u0635\u0648\u0631\u0629.pdf", "\u0444\u043e\u0442\u043e.pdf", "\u732b.png"]


@pytest.mark.parametrize("ascii_rows", [1, 2000])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, encoding) for name in WESTERN + OTHERS for encoding in UNICODE),
        *((name, "cp1252") for name in WESTERN),
    ],
)
def test_one_name_that_is_not_ascii_is_read_wherever_it_comes(
    tmp_path, monkeypatch, name, encoding, ascii_rows
):
    warnings = []
    monkeypatch.setattr(logger, "warning", lambda message, *_: warnings.append(message))
    names = ["cat.pdf"] * ascii_rows + [name]
    (tmp_path / "cat.pdf").touch()
    (tmp_path / "list.csv").write_bytes("\r\n".join(["file", *names, ""]).encode(encoding))

    entries = Manifest(tmp_path / "list.csv").entries("What?")

    assert [entry.name for entry in entries] == names
    assert ["Windows-1252" in warning for warning in warnings] == [True] * (encoding == "cp1252")
