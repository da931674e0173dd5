"""Finds a model's folder, on disk or on the Hugging Face hub."""

from pathlib import Path

from megatron_rl.runtime.errors import InputError

TOKENIZER_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
_UNUSED_FILES = ("*/*", "consolidated*.safetensors*")  # Mistral's repositories hold the weights in its own format too


def model_folder(path: str, patterns: tuple[str, ...] = ("config.json",)) -> Path:
    """The local folder of a model, after downloading the files that match `patterns` if it is a hub name."""
    if Path(path).is_dir():
        return Path(path).resolve()
    if path.startswith(("/", ".", "~")) or path.count("/") > 1 or Path(path).exists():
        raise InputError(f"{path} is not a folder; give a Hugging Face model folder or a hub name")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(path, allow_patterns=list(patterns), ignore_patterns=list(_UNUSED_FILES)))
    except Exception as error:
        raise HubUnavailable(
            f"{path} is not a folder, and the hub did not give it ({type(error).__name__}); "
            "check the name, log in if the model is gated, or download it and give the folder"
        ) from None


def download_model(path: str) -> Path:
    """The model's code is fetched only so that an export can carry it along."""
    return model_folder(path, (*TOKENIZER_FILES, "*.py", "*.safetensors"))


class HubUnavailable(InputError):
    """A hub name could not be fetched."""
