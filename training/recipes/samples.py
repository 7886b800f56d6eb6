"""A recipe's training and evaluation datasets, and the functions that collate their batches."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from regrow.core.common.errors import BadInput
from regrow.core.config.recipe_spec import RecipeSpec
from regrow.core.data.sampling import Permutation
from regrow.training.data.tokens import TokenFiles
from regrow.training.recipes import sources
from regrow.training.recipes.hub import Config, Tokenizer
from regrow.training.recipes.tokenizing import OPENS_A_DOCUMENT, Tokenized, tokenize

IGNORED = -100
# In a sample, the target of a document's last token: the next document does not follow from it.
_BOUNDARY = IGNORED - 1
_DEFAULT_CONTEXT = 1024

Sample = tuple[torch.Tensor, torch.Tensor]


class TokenBatch(NamedTuple):
    """A collated micro-batch of token ids."""

    inputs: torch.Tensor
    targets: torch.Tensor  # the next token at each position, or IGNORED
    mask: torch.Tensor | None  # None if nothing is padding, or there are positions
    positions: torch.Tensor | None = None  # if a row holds several documents


class Samples:
    """A dataset of the text and JSON Lines files' samples, followed by the token files'."""

    def __init__(
        self,
        key: str,
        text: Tokenized | None,
        tokens: TokenFiles | None,
        vocabulary: int,
        ends: list[int],
    ) -> None:
        short = sources.remark(
            tokens.too_short if tokens else [], "left out, as shorter than `context`"
        )
        self.remarks = ([] if text is None else text.remarks) + short
        self._key, self._vocabulary = key, vocabulary
        self._ends = torch.tensor(ends, dtype=torch.int64)
        self._text: Any = text or ()
        self._tokens: Any = tokens or ()

    def __len__(self) -> int:
        return len(self._text) + len(self._tokens)

    def __getitem__(self, index: int) -> Sample:
        if index >= len(self._text):
            inputs, targets = self._tokens[index - len(self._text)]
            self._check(torch.cat([inputs, targets]), "a token file", "`token_dtype`")
            return inputs, targets.masked_fill(torch.isin(inputs, self._ends), _BOUNDARY)
        marked = torch.tensor(self._text[index], dtype=torch.int64)
        ids = torch.where(marked < 0, ~marked, marked % OPENS_A_DOCUMENT)
        self._check(ids, "the tokenized text", "`tokenizer`")
        targets = ids.masked_fill(marked < 0, IGNORED)
        return ids[:-1], targets.masked_fill(marked >= OPENS_A_DOCUMENT, _BOUNDARY)[1:]

    def _check(self, ids: torch.Tensor, holder: str, setting: str) -> None:
        """Refuse an id outside the vocabulary, which on a GPU would look like a hardware fault."""
        if len(wrong := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise BadInput(
                f"recipe.{self._key}: {holder} has the id {int(wrong[0])}, and the model's are 0 "
                f"to {self._vocabulary - 1}. Check {setting}, or raise `vocab_size` in `config`."
            )


class ShuffledSlice:
    """A slice of one fixed shuffle, so that the held-out samples come from all of the files."""

    def __init__(self, whole: Samples, positions: range) -> None:
        self._whole, self._positions = whole, positions
        self._order = Permutation(len(whole), seed=0)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Sample:
        return self._whole[self._order[self._positions[index]]]


class Datasets(NamedTuple):
    """A recipe's datasets, with notes for the user on how its files were used."""

    training: Samples | ShuffledSlice
    held_out: Samples | ShuffledSlice  # may be empty
    remarks: list[str]


def load(
    recipe: RecipeSpec, config: Config, tokenizer: Tokenizer | None, *, packs: bool
) -> Datasets:
    """Find, tokenize and split the recipe's data."""
    files = sources.find(recipe)
    read = partial(_read, recipe, config, tokenizer, packs)
    whole = read("data", files.training)
    remarks = files.remarks + whole.remarks
    if files.evaluation:
        held_out = read("eval_data" if recipe.eval_data else "data", files.evaluation)
        return Datasets(whole, held_out, list(dict.fromkeys(remarks + held_out.remarks)))
    kept = recipe.held_out_of(len(whole))
    return Datasets(
        ShuffledSlice(whole, range(kept, len(whole))), ShuffledSlice(whole, range(kept)), remarks
    )


def _read(
    recipe: RecipeSpec,
    config: Config,
    tokenizer: Tokenizer | None,
    packs: bool,
    key: str,
    found: list[sources.DataFile],
) -> Samples:
    context, text, tokens = _context(recipe, config), None, None
    if readable := [source for source in found if source.kind != "tokens"]:
        if tokenizer is None:
            raise BadInput(
                f"recipe.tokenizer: is required for {readable[0].name}, as the model comes with "
                "none. Add `tokenizer: bytes`, or a hub name or folder."
            )
        text = tokenize(readable, tokenizer, context, packs=packs)
    if names := [source.name for source in found if source.kind == "tokens"]:
        tokens = TokenFiles(names, context=context, dtype=recipe.token_dtype)
    ends = _end_tokens(recipe, config, tokenizer)
    samples = Samples(key, text, tokens, config.get_text_config().vocab_size, ends)
    if not len(samples):
        cut = [remark for remark in samples.remarks if "left out" in remark]
        why = f"{cut[0]}. Raise `context`" if cut else "It is empty"
        which = found[0].name + " with the other files" * (len(found) > 1)
        raise BadInput(f"recipe.{key}: {which} gives no sample. {why}.")
    if tokens and not ends:
        samples.remarks.append("each token file is one document, as `config` has no eos_token_id")
    return samples


def _end_tokens(recipe: RecipeSpec, config: Config, tokenizer: Tokenizer | None) -> list[int]:
    """Return the ids that end a token file's documents. An architecture's default may not fit."""
    is_given = "eos_token_id" in recipe.config
    ids = [] if is_given or tokenizer is None else [tokenizer.eos_token_id]
    if is_given or (recipe.model and not recipe.tokenizer):
        own = getattr(config.get_text_config(), "eos_token_id", None)
        ids += own if isinstance(own, list) else [own]
    return [one for one in ids if one is not None]


def _context(recipe: RecipeSpec, config: Config) -> int:
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if recipe.context and 0 < longest < recipe.context:
        raise BadInput(
            f"recipe.context: {recipe.context} is more than the model's {longest} positions. "
            "Lower it."
        )
    return recipe.context or (longest if 0 < longest < _DEFAULT_CONTEXT else _DEFAULT_CONTEXT)


def collate_packed(samples: list[Sample]) -> TokenBatch:
    """Collate with positions that restart at each document, from which transformers masks."""
    batch = _padded(samples)
    targets = pad_sequence([one[1] for one in samples], batch_first=True)
    if not (opens := (targets == _BOUNDARY)[:, :-1]).any():
        return batch
    columns = torch.arange(targets.shape[1]).expand_as(targets)
    starts = (columns * functional.pad(opens, (1, 0))).cummax(1).values
    return batch._replace(mask=None, positions=columns - starts)


def collate_apart(samples: list[Sample]) -> TokenBatch:
    """Collate with a row for each document. Only a token file's samples can hold several."""
    rows: list[Sample] = []
    for inputs, targets in samples:
        cuts = ((targets[:-1] == _BOUNDARY).nonzero().flatten() + 1).tolist()
        pieces = list(zip(inputs.tensor_split(cuts), targets.tensor_split(cuts), strict=True))
        rows += [piece for piece in pieces if (piece[1] >= 0).any()] or pieces[:1]
    return _padded(rows)


def _padded(rows: list[Sample]) -> TokenBatch:
    """Pad on the right, where no real token attends, so any id will do."""
    inputs, targets = [one[0] for one in rows], [one[1].clamp(min=IGNORED) for one in rows]
    mask = pad_sequence([torch.ones_like(one) for one in inputs], batch_first=True)
    return TokenBatch(
        pad_sequence(inputs, batch_first=True),
        pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        None if mask.all() else mask,
    )
