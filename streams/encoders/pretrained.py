"""The `minilm` encoder: a pretrained sentence encoder in ONNX, from a model hub or a folder."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Final

import numpy as np
import onnxruntime
from filelock import FileLock
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, Truncation

from models.arrays import Floats, Ints
from models.ranking.encoders.base import Encoder, EncoderInput, Role, normalised
from streams.errors import GoalstreamError

DEFAULT_MODEL: Final = "Xenova/all-MiniLM-L6-v2"
_DEFAULT_REVISION: Final = "751bff37182d3f1213fa05d7196b954e230abad9"
_POOLING_FILE: Final = "1_Pooling/config.json"
_POOLINGS: Final[dict[str, Callable[[Floats], Floats]]] = {
    "mean_tokens": lambda tokens: tokens.mean(1),
    "cls_token": lambda tokens: tokens[:, 0],
    "max_tokens": lambda tokens: tokens.max(1),
    "lasttoken": lambda tokens: tokens[:, -1],
}
"""From a vector for each token to one for the text, by the names that Sentence Transformers gives them."""
_MODEL_FILES: Final = ("onnx/model.onnx", "model.onnx")
# Longer text is cut, since the network's time grows with its length.
_MAX_TOKENS: Final = 96
_TOKENS_PER_BATCH: Final = 512

log: Final = logging.getLogger(__name__)


class Pretrained(Encoder):
    """The network is too slow for a request, so `encode_fast` adds up vectors made for each token beforehand."""

    slow = True

    def __init__(self, name: str, model: str) -> None:
        network = _find_network(model)
        folder = network.parent.parent if network.parent.name == "onnx" else network.parent
        pooling = _read_pooling(folder / _POOLING_FILE, model)
        self._pool = _POOLINGS[pooling]
        with network.open("rb") as file:
            version = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        super().__init__(name, version if pooling == "mean_tokens" else f"{version}-{pooling}")
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._network = onnxruntime.InferenceSession(network, options, providers=["CPUExecutionProvider"])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.padding = None
        tokenizer.truncation = Truncation(_MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        self._by_token = self._token_table()

    def encode_fast(self, text: EncoderInput, role: Role) -> Floats:
        numbers = self._tokenizer.encode(text.sentence(), add_special_tokens=False).ids
        return normalised(self._by_token[numbers].sum(0, dtype=float))

    def encode(self, text: EncoderInput, role: Role) -> Floats:
        if not text.sentence():
            return self.encode_fast(text, role)
        return normalised(self._run(np.array([self._tokenizer.encode(text.sentence()).ids]))[0].astype(float))

    def _run(self, numbers: Ints) -> Floats:
        given = {
            "input_ids": numbers,
            "attention_mask": np.ones_like(numbers),
            "token_type_ids": np.zeros_like(numbers),
        }
        inputs = {wanted.name: given[wanted.name].astype(np.int64) for wanted in self._network.get_inputs()}
        return self._pool(np.asarray(self._network.run(None, inputs)[0]))

    def _token_table(self) -> Floats:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "goalstream")
        path = cache / f"tokens-{self.version}.npy"
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "tokens.lock"):
            if not path.exists():
                log.info("Preparing %s; this happens once and takes about a minute", self.name)
                np.save(draft := path.with_suffix(".part.npy"), self._encode_every_token())
                draft.rename(path)
        return np.asarray(np.load(path))

    def _encode_every_token(self) -> Floats:
        special = self._tokenizer.encode("").ids
        size = self._tokenizer.get_vocab_size()
        alone = np.array([[*special[:1], number, *special[1:]] for number in range(size)])
        table = np.vstack(
            [self._run(alone[first : first + _TOKENS_PER_BATCH]) for first in range(0, size, _TOKENS_PER_BATCH)]
        )
        # The mean is removed because it would swamp a sum. Common tokens say least and come first in a vocabulary, so a
        # token's number stands in for its rarity.
        rarity = np.log1p(np.arange(size) / 100) / np.log1p(size / 100)
        return np.asarray((table - table.mean(0)) * rarity[:, None] ** 2, np.float16)


def _read_pooling(path: Path, model: str) -> str:
    """A model that does not say how it pools takes the mean."""
    if not path.exists():
        return "mean_tokens"
    config = json.loads(path.read_bytes())
    flagged = [name.removeprefix("pooling_mode_") for name, value in config.items() if value is True]
    named = [name for name in _POOLINGS if name.partition("_")[0] == config.get("pooling_mode")]
    modes = named or [name for name in flagged if name != "include_prompt"]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise GoalstreamError(f"the model {model} pools in a way that is not one of: {', '.join(_POOLINGS)}")
    return modes[0]


def _find_network(model: str) -> Path:
    revision = _DEFAULT_REVISION if model == DEFAULT_MODEL else None
    files = ["tokenizer.json", _POOLING_FILE, *_MODEL_FILES]
    try:
        folder = model if Path(model).is_dir() else snapshot_download(model, revision=revision, allow_patterns=files)
    except Exception as error:
        raise GoalstreamError(f"cannot fetch the model {model}: {str(error).splitlines()[0]}") from None
    found = [Path(folder, name) for name in _MODEL_FILES if Path(folder, name).exists()]
    if not (found and Path(folder, "tokenizer.json").exists()):
        raise GoalstreamError(f"the model {model} needs tokenizer.json, and {' or '.join(_MODEL_FILES)}")
    return found[0]
