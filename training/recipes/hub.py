"""Loads a recipe's config, tokenizer and weights from the Hugging Face Hub or a folder."""

import copy
import difflib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.utils.quantization_config import Mxfp4Config

from regrow.core.checkpoint.export import CONFIG
from regrow.core.common.errors import BadInput
from regrow.core.common.text import decode, one_line
from regrow.core.config.recipe_spec import BYTE_TOKENIZER, RecipeSpec

# transformers makes its classes at run time, so their types say little.
Config = Any
Tokenizer = Any

_CHECK_THE_NAME = "Check the name or path. A gated model needs `secrets: [HF_TOKEN]`."
_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_BYTE_CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@contextmanager
def as_bad_input(what: str, advice: str) -> Iterator[None]:
    """Turn any error into BadInput, as Hugging Face's libraries refuse input with every type."""
    try:
        yield
    except (BadInput, MemoryError):
        raise
    except Exception as error:
        message = one_line(str(error) or type(error).__name__, 400).rstrip(".")
        raise BadInput(f"{what}: {message}. {advice}") from error


def load_tokenizer(recipe: RecipeSpec) -> Tokenizer | None:
    """Return the recipe's tokenizer, or None if it has none. Token files need none."""
    if recipe.tokenizer == BYTE_TOKENIZER:
        tokenizer = _byte_tokenizer()
    elif recipe.tokenizer:
        with as_bad_input(f"recipe.tokenizer: {recipe.tokenizer!r} does not load", _CHECK_THE_NAME):
            tokenizer = AutoTokenizer.from_pretrained(
                _source(recipe.tokenizer), trust_remote_code=False
            )
    elif recipe.model and _has_tokenizer(_source(recipe.model)):
        what = f"recipe.model: the tokenizer of {recipe.model!r} does not load"
        with as_bad_input(what, "Name one with `tokenizer`."):
            tokenizer = AutoTokenizer.from_pretrained(
                _source(recipe.model), revision=recipe.revision, trust_remote_code=False
            )
    else:
        return None
    if recipe.chat_template:
        with as_bad_input("recipe.chat_template", "Name a Jinja template."):
            path = Path(_source(recipe.chat_template))
            tokenizer.chat_template = decode(path.read_bytes(), str(path))
    return tokenizer


def _has_tokenizer(source: str) -> bool:
    """Look for its files, as transformers makes up an empty tokenizer for a folder with none."""
    path = Path(source)
    names = ("tokenizer*", "vocab*", "*.model")
    return not path.exists() or any(file for name in names for file in path.glob(name))


def _byte_tokenizer() -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ids = {letter: number for number, letter in enumerate(alphabet)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<|end|>", "<|start|>"])
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=inner, eos_token="<|end|>", chat_template=_BYTE_CHAT
    )


def stored_settings(recipe: RecipeSpec) -> dict[str, Any]:
    """Return the config.json of the recipe's `model`."""
    if recipe.model is None:
        return {}
    with as_bad_input(f"recipe.model: {recipe.model!r} does not load", _CHECK_THE_NAME):
        stored, _ = PreTrainedConfig.get_config_dict(
            _source(recipe.model), revision=recipe.revision
        )
    if "model_type" not in stored | recipe.config:
        raise BadInput(
            f"recipe.model: {recipe.model!r} has no config.json with a `model_type`. "
            "Name a whole model, as `save_pretrained` writes it."
        )
    return stored


def make_config(recipe: RecipeSpec, stored: dict[str, Any], tokenizer: Tokenizer | None) -> Config:
    """Build the config. The recipe's keys go to its constructor, so that derived values follow."""
    settings = stored | recipe.config
    kind = str(settings["model_type"])
    if kind not in (known := modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        raise BadInput(
            f"recipe: model_type {kind!r} is no causal language model of transformers "
            f"{transformers.__version__}. {_did_you_mean(kind, list(known))}"
        )
    if tokenizer is not None and recipe.from_scratch and (recipe.tokenizer or not stored):
        ids = {name: getattr(tokenizer, name) for name in _SPECIAL_IDS}
        settings = stored | ids | {"vocab_size": len(tokenizer)} | recipe.config
    with as_bad_input("recipe.config", "Correct that value."):
        plain = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(stored))
        config = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))
    # transformers keeps a key that it does not know, and never looks at it.
    for key in recipe.config:
        if hasattr(config, key) and not hasattr(plain, key):
            advice = _did_you_mean(key, list(plain.to_dict()))
            raise BadInput(f"recipe.config.{key}: {kind} has no such key. {advice}")
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        config.is_encoder_decoder or getattr(config, "is_decoder", False)
    ):
        raise BadInput(
            f"recipe: {kind} is an encoder, which would see the tokens that it is to predict. "
            "Name a causal model, or add `config: {is_decoder: true}`."
        )
    config.name_or_path = recipe.model or ""
    return config


def config_text(model: Any) -> str:
    """Return the model's config as JSON, with no dtype, so that a loader uses the weights'."""
    settings = json.loads(model.config.to_json_string(), object_hook=_portable)
    return json.dumps(settings | {"architectures": [type(model).__name__]}, indent=2)


def config_from(text: str) -> Config:
    """Load a config from a checkpoint's JSON, running no remote code."""
    with (
        tempfile.TemporaryDirectory() as folder,
        as_bad_input("The checkpoint's config does not load", "Upgrade transformers."),
    ):
        Path(folder, CONFIG).write_text(json.dumps(json.loads(text, object_hook=_portable)))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _portable(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the implementations, which may name a kernel on the Hub: a checkpoint runs no code."""
    return {k: v for k, v in settings.items() if k != "dtype" and "_implementation" not in k}


def _did_you_mean(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean `{close[0]}`?" if close else "Check it, or upgrade transformers."


def untrained(config: Config, dtype: torch.dtype) -> Any:
    """Build a model with newly initialized weights."""
    config = copy.deepcopy(config)
    config.__dict__.pop("quantization_config", None)
    with as_bad_input("recipe: the model cannot be built", "Look at `config`."):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]


def trained(recipe: RecipeSpec, config: Config, dtype: torch.dtype) -> Any:
    """Load the pretrained model into host memory, dequantizing MXFP4 weights such as GPT-OSS's."""
    assert recipe.model
    config, unpacking = copy.deepcopy(config), {}
    if packed := getattr(config, "quantization_config", None):
        if (method := packed.get("quant_method")) != "mxfp4":
            raise BadInput(
                f"recipe.model: {recipe.model!r} is quantized with {method}, which cannot be "
                "trained. Name the model that it was made from."
            )
        unpacking["quantization_config"] = Mxfp4Config(dequantize=True)
    with as_bad_input(f"recipe.model: {recipe.model!r} does not load", _CHECK_THE_NAME):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            _source(recipe.model),
            config=config,
            dtype=dtype,
            revision=recipe.revision,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **unpacking,
        )
    model, report = loaded
    if lacking := {*report["missing_keys"], *(one[0] for one in report["mismatched_keys"])}:
        raise BadInput(
            f"recipe.model: {recipe.model!r} has no weights that fit `{min(lacking)}`. Leave its "
            "shape alone in `config`, or add `from_scratch: true`."
        )
    return model


def generation_settings(recipe: RecipeSpec) -> Any | None:
    """Return the pretrained generation config, which has a chat model's stop tokens."""
    if recipe.model is None or recipe.from_scratch:
        return None
    try:
        return transformers.GenerationConfig.from_pretrained(
            _source(recipe.model), revision=recipe.revision or "main"
        )
    except OSError:
        return None


def _source(name: str) -> str:
    return os.path.expanduser(name)  # noqa: PTH111 - a hub name must stay as it is
