"""The files of a Hugging Face model, from a folder or from the hub. No code is ever fetched."""

import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.files import read_bytes

KEY = "model.huggingface"
_INDEX = "model.safetensors.index.json"


class _UnreachableError(ScenarioError):
    """The file is not in the cache, and the hub has not said whether it exists."""


def config_file(source: str) -> Path:
    if path := find_file(source, "config.json"):
        return path
    raise ScenarioError(f"{source} has no config.json. Is it a model's folder?", KEY)


def read_config(source: str | dict[str, Any]) -> dict[str, Any]:
    """From a hub id, a path, or the config itself."""
    return read_json(config_file(source)) if isinstance(source, str) else source


def find_file(source: str, name: str) -> Path | None:
    """The model's file of that name, or None if it has none."""
    if Path(source).is_absolute():
        path = Path(source)
        if not path.exists():
            raise ScenarioError(f"{path} does not exist. Check the path.", KEY)
        if path.is_file() and name == "config.json":
            return path
        path = (path if path.is_dir() else path.parent) / name
        return path if path.exists() else None
    return _download(source, name)


def _download(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        if not _is_cached(repository, name):
            _ask_once(repository, name)
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's client raises its transport's own errors too
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_offline:
            return None
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise _UnreachableError(
            f"cannot get {name} of {repository!r} from the Hugging Face hub ({reason}). Check the "
            "id and the network, log in if the model is gated, or give a local folder.",
            KEY,
        ) from None


def _ask_once(repository: str, name: str) -> None:
    """Raises what a download would raise only after minutes of trying again."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HfHubHTTPError as error:
        # The hub is there. The download notes a missing file, and waits out a rate limit.
        if error.response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise


def _is_cached(repository: str, name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(repository, name), str)


def read_json(path: Path) -> dict[str, Any]:
    content = read_bytes(path, limits.CONFIG_BYTES, KEY)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ScenarioError(f"{path} is not valid JSON: {error}.", KEY) from None
    if not isinstance(data, dict):
        raise ScenarioError(f"{path} should hold a JSON object.", KEY)
    return data


def weight_files(source: str) -> list[Path]:
    try:
        if whole := find_file(source, "model.safetensors"):
            return [whole]
    except _UnreachableError:
        if not _is_cached(source, _INDEX):  # offline, nothing else shows that a model is sharded
            raise
    if index := find_file(source, _INDEX):
        return shard_files(source, index)
    raise ScenarioError(
        f"{source} has no model.safetensors. Pickled checkpoints are never read: convert it, "
        "or use `weights: random`.",
        "model.weights",
    )


def shard_files(source: str, index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ScenarioError(f"{index} has no weight_map.", "model.weights")
    files = []
    for name in sorted({str(name) for name in weight_map.values()}):
        if Path(name).name != name or not (path := find_file(source, name)):
            raise ScenarioError(f"{index} lists {name}, which is not beside it.", "model.weights")
        files.append(path)
    return files
