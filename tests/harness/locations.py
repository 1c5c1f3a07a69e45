"""Where programs, data and models are. What may be absent skips the test that asks for it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EMBEDDED_MODEL = ROOT / "models" / "sums"


def program(name: str = "waybill") -> Path:
    """A built program, from $WAYBILL_BIN_DIR or the release build."""
    path = Path(os.environ.get("WAYBILL_BIN_DIR", ROOT / "build" / "release" / "bin")) / name
    if not path.is_file():
        pytest.fail(f"{path} is not built; run scripts/test, or set WAYBILL_BIN_DIR")
    return path.resolve()


def shared_data() -> Path:
    """The folder of published `configs/` and `templates/`, which the repository does not hold."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the published configs and templates are not in {folder}")
    return folder


def hub_model(name: str, *, weights: bool = True) -> Path:
    """A model's folder in the hub cache, downloaded if need be."""
    import httpx
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "*.txt", "*.model", *(["*.safetensors"] if weights else [])]
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    if weights and not any(folder.glob("*.safetensors")):
        pytest.skip(f"the weights of {name} cannot be downloaded")
    return folder
